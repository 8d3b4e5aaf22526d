"""A temporary SQLite database, for working data that may exceed memory."""

from collections.abc import Generator
from contextlib import ExitStack, closing, contextmanager

import apsw

from common.errors import Unavailable


def open_temporary_database(schema: str, *, page_cache_kb: int) -> apsw.Connection:
    """Create a database with the statements in `schema`, and begin a transaction that is never committed.

    The caller closes the connection. The file has no name, so the operating system deletes it even if the server is
    killed.
    """
    with ExitStack() as close_on_error:
        database = close_on_error.enter_context(closing(apsw.Connection("")))
        database.execute(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{page_cache_kb}; {schema} BEGIN;").fetchall()
        close_on_error.pop_all()
    return database


@contextmanager
def translate_disk_errors(operation: str) -> Generator[None]:
    """Raise Unavailable if the temporary directory is full or not writable. `operation` is a noun, such as "import"."""
    try:
        yield
    except (apsw.FullError, apsw.IOError, apsw.CantOpenError) as error:
        raise Unavailable(f"the server cannot store the {operation} in its temporary directory: {error}") from error
