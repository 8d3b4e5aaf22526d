"""The options that every write command has."""

import functools
import uuid
from datetime import datetime
from typing import Any

import click

from common.errors import TracegridError
from tracegrid_cli.components.arguments import UTF8_TEXT, Command, IsoTimestamp

reason_option = click.option("--reason", type=UTF8_TEXT, default="", help="The reason to record in the history.")


def write_options(command: Command) -> Command:
    """Add `--request-id` and `--occurred-at` to a command, which receives them as `options: WriteOptions`."""

    @click.option(
        "--occurred-at",
        "--at",
        type=IsoTimestamp(),
        help="The event time: local, unless it has a UTC offset. The default is now.",
    )
    @click.option("--request-id", type=UTF8_TEXT, default="", help="An idempotency key, which makes a retry safe.")
    @functools.wraps(command)
    def invoke_with_options(request_id: str, occurred_at: datetime | None, **other_arguments: Any) -> None:
        request_id = request_id or uuid.uuid4().hex
        try:
            command(options={"request_id": request_id, "occurred_at": occurred_at}, **other_arguments)
        except TracegridError as error:
            if not _has_unknown_outcome(error.__cause__):
                raise
            hint = f"The write may have been recorded. To retry it safely, pass --request-id {request_id}"
            raise TracegridError(f"{error}\n{hint}") from error

    return invoke_with_options


def _has_unknown_outcome(error: BaseException | None) -> bool:
    import grpc

    return isinstance(error, grpc.RpcError) and error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED")
