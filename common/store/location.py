"""Store locations, `sqlite:DIRECTORY` or `dynamodb:TABLE_PREFIX`, and the backend that each selects."""

import re
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from common.errors import InvalidArgument
from common.store.base import Store


def is_embedded(location: str) -> bool:
    return location.startswith("sqlite:")


def normalize_location(location: str) -> str:
    """Resolve a SQLite location to an absolute path, so that all paths to one directory compare equal."""
    return f"sqlite:{_get_directory(location).resolve()}" if is_embedded(location) else location


def may_exist(location: str, service: str) -> bool:
    """Return False if the service's SQLite file is missing. Call it before `open_store`, which would create it."""
    return not is_embedded(location) or _get_database_path(location, service).exists()


def open_store(location: str, service: str) -> AbstractAsyncContextManager[Store]:
    """Open one service's tables. Only the selected backend is imported, because the AWS libraries load slowly."""
    match location.partition(":"):
        case "sqlite", _, directory if directory:
            from common.store.sqlite.store import open_sqlite

            return open_sqlite(_get_database_path(location, service))
        case "dynamodb", _, prefix if re.fullmatch(r"[A-Za-z0-9_.-]{1,100}", prefix):
            from common.store.dynamodb.store import open_dynamodb

            return open_dynamodb(prefix)
    raise InvalidArgument(
        f"the store {location!r} is neither sqlite:DIRECTORY nor dynamodb:TABLE_PREFIX "
        "(a prefix is 1 to 100 letters, digits, dots, dashes and underscores)"
    )


def _get_directory(location: str) -> Path:
    return Path(location.removeprefix("sqlite:")).expanduser()


def _get_database_path(location: str, service: str) -> Path:
    return _get_directory(location) / f"{service}.sqlite3"
