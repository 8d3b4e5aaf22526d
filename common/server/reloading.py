"""Reloads the tokens file and the TLS certificate when they change."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import structlog

from common.errors import TracegridError

POLL_INTERVAL_SECONDS = 0.5

log = structlog.get_logger()


async def reload_on_change(paths: Sequence[Path], reload: Callable[[], None]) -> None:
    """Call `reload` once changed files have the same content in two consecutive polls.

    That skips a partly written file, and a certificate whose key is not yet replaced. Content is compared, and not
    modification times, because Kubernetes replaces a mounted secret through a symbolic link.
    """
    file_names = [str(path) for path in paths]
    loaded_contents = previous_contents = _read_files(paths)
    while True:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        contents = await asyncio.to_thread(_read_files, paths)
        if contents == previous_contents != loaded_contents:
            loaded_contents = contents
            try:
                reload()
            except TracegridError as error:
                log.error("reload failed", files=file_names, cause=str(error))
            else:
                log.info("reloaded", files=file_names)
        previous_contents = contents


def _read_files(paths: Sequence[Path]) -> list[bytes] | None:
    try:
        return [path.read_bytes() for path in paths]
    except OSError:
        return None
