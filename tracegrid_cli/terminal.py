"""Terminal output. Data goes to stdout, and progress to stderr."""

import sys
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

COLUMN_SEPARATOR = "   "


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that a scanned id cannot inject terminal control sequences."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, right: Iterable[int] = ()) -> None:
    """Print a table. `right` is the indexes of the right-aligned columns.

    Rows are never wrapped, so that an id can be copied from one line.
    """
    from rich.cells import cell_len  # rich.table.Table takes 30 s for 100,000 rows

    right_aligned_indexes = set(right)

    def align_column(column_index: int, texts: Iterable[str]) -> list[str]:
        cells = list(map(escape_control_characters, texts))
        cell_widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        column_width = max(cell_widths)
        justify = str.rjust if column_index in right_aligned_indexes else str.ljust
        return [justify(cell, column_width + len(cell) - width) for cell, width in zip(cells, cell_widths, strict=True)]

    columns = starmap(align_column, enumerate(zip(headers, *rows, strict=True)))
    header_line, *row_lines = (COLUMN_SEPARATOR.join(cells).rstrip() for cells in zip(*columns, strict=True))
    print("\n".join([header_line, "─" * cell_len(header_line), *row_lines]))


def create_progress_bars() -> Progress:
    """Return progress bars that are displayed only if stderr is a terminal, and are erased on exit."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
