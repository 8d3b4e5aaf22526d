"""The user's options for parsing a parts list."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import tzinfo

NO_COLUMN = "none"

type ColumnSelectors = Mapping[str, Sequence[str]]
"""Maps a role, such as "parent", to selectors. A selector is a column name, a 1-based column number, or NO_COLUMN.

The role "ancestor" has one column for each level above the id, starting at the root.
"""


@dataclass(frozen=True)
class ReadOptions:
    """Column roles, the separator and the sheet are detected from the file where they are not specified."""

    columns: ColumnSelectors = field(default_factory=dict)
    separator: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    time_zone: tzinfo | None = None
    time_format: str | None = None
    null_texts: Collection[str] = ()
    """The texts that represent an empty cell in the file, such as "NULL"."""
    fill_down: bool = False
    """Whether an empty parent cell repeats the one above it."""
    literal_ids: bool = False
    """Whether to accept ids and lots that resemble a spreadsheet's conversion, such as "1001.0"."""


def format_option(role: str) -> str:
    return "--level-columns" if role == "ancestor" else f"--{role}-column"
