"""Arguments, options and the client that several component commands share."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime, time
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from tracegrid_cli.connection import Connector

if TYPE_CHECKING:
    from tracegrid import ComponentClient

type Command = Callable[..., None]


class Utf8Text(click.ParamType[str]):
    """Rejects an argument with undecodable bytes, which a protobuf string cannot contain."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            value.encode()
        except UnicodeError:
            self.fail(f"{value!a} is not UTF-8 text", param, ctx)
        return value


class IsoTimestamp(click.ParamType[datetime]):
    """An ISO 8601 date or time. Without a UTC offset, it is in the local time zone."""

    name = "time"

    def __init__(self, default_time: time = time.min) -> None:
        """`default_time` is the time of day of a value that is only a date."""
        self._default_time = default_time

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        with suppress(ValueError, OverflowError):
            return datetime.combine(date.fromisoformat(value), self._default_time).astimezone()
        try:
            return datetime.fromisoformat(value).astimezone()
        except ValueError, OverflowError:
            self.fail(f"{value!r} is not a time like 2026-03-14, 2026-03-14T08:30 or 2026-03-14T07:30Z", param, ctx)


UTF8_TEXT = Utf8Text()

component_id_argument = click.argument("id", type=UTF8_TEXT)
as_of_option = click.option(
    "--as-of", type=IsoTimestamp(), help="Query as of this time: local, unless it has a UTC offset. A date means 00:00."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")


def declare_format_option(choices: Sequence[str], help: str) -> Callable[[Command], Command]:
    """Return the `--format` option. The first of `choices` is the default."""
    choice_type = click.Choice(choices, case_sensitive=False)
    return click.option("--format", "output_format", type=choice_type, default=choices[0], show_default=True, help=help)


def combine_decorators(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return one decorator that is equivalent to `decorators`, stacked in this order."""
    return lambda command: reduce(lambda decorated, decorate: decorate(decorated), reversed(decorators), command)


@contextmanager
def open_client(connect: Connector) -> Generator[ComponentClient]:
    from tracegrid import ComponentClient

    with connect() as endpoint, ComponentClient(endpoint) as client:
        yield client


@contextmanager
def suppress_not_found() -> Generator[None]:
    """Suppress an RpcError with the status NOT_FOUND."""
    import grpc

    try:
        yield
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.NOT_FOUND:
            raise
