"""Reads the file of `--ids-from` as a parts list of which only the id column is used."""

import re
import shutil
import tempfile
from pathlib import Path

import click

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.columns import ROLES
from tracegrid_cli.components.formats.options import NO_COLUMN, ReadOptions
from tracegrid_cli.components.formats.reader import open_parts_list

_LEVEL_COLUMNS_HINT = re.compile(r"\. If [^.]* --level-columns$")  # only `import` has that option


def read_ids(path: Path, id_column: str | None, encoding: str) -> list[str]:
    """Return at least one id. An empty list would mean "every component" to ReleaseHold."""
    with tempfile.TemporaryDirectory(prefix="tracegrid-") as directory:
        copy_path = Path(directory, "ids")  # `path` may be a pipe, which cannot be read twice
        with click.open_file(path, "rb") as source, copy_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        try:
            ids = _read_table_or_list(copy_path, id_column, encoding)
        except InvalidArgument as error:
            message = _LEVEL_COLUMNS_HINT.sub("", str(error)).replace(str(copy_path), f"--ids-from {path}")
            raise InvalidArgument(message) from None
    if not ids:
        raise InvalidArgument(f"--ids-from {path} contains no id")
    return ids


def _read_table_or_list(path: Path, id_column: str | None, encoding: str) -> list[str]:
    try:
        ids, _ = _read_column(path, id_column, encoding)
    except InvalidArgument:
        if id_column:
            raise
        ids, column_count = _read_column(path, "1", encoding)
        if column_count > 1:  # only a plain list needs no header
            raise
    return ids


def _read_column(path: Path, id_column: str | None, encoding: str) -> tuple[list[str], int]:
    """Return the ids, and the table's number of columns."""
    columns = {role: [NO_COLUMN] for role in ROLES if role not in ("id", "ancestor", "children")}
    if id_column:
        columns["id"] = [id_column]
    with open_parts_list(path, ReadOptions(columns, encoding=encoding, literal_ids=True)) as parts_list:
        return [row.id for row in parts_list.rows], len(parts_list.columns.names)
