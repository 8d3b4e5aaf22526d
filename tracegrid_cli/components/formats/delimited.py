"""Reads delimited text, such as CSV and TSV, and detects its separator."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.header import (
    MAX_HEADER_SEARCH_LINES,
    Line,
    count_recognized_names,
    find_header_index,
)
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.table import PartsList, read_table, skip_blank_lines

CANDIDATE_SEPARATORS = ",", ";", "\t", "|"
DUMP_SEPARATOR, DUMP_LINE_TERMINATOR = "\t|\t", "\t|"  # the format of NCBI's .dmp files

_HORIZONTAL_RULE = re.compile(r"[\s:+]*-{3}[-\s:+]*")


def read_delimited(iter_text_lines: Callable[[], Iterable[str]], options: ReadOptions) -> PartsList:
    """Each call of `iter_text_lines` restarts at line 1."""
    sample = list(islice(iter_text_lines(), 2 * MAX_HEADER_SEARCH_LINES))
    separator = options.separator or _detect_separator(sample, options)
    sample_lines = _split_sample(sample, separator)
    header_index = find_header_index(sample_lines, options.columns) or 0
    header = sample_lines[header_index][1] if sample_lines else []
    # Unless the header shows that cells are padded, a space is part of an id.
    skip_initial_space = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    is_printed = any(_is_horizontal_rule(cells) for _, cells in sample_lines[header_index + 1 : header_index + 2])

    def iter_lines() -> Iterator[Line]:
        lines = _split_lines(iter_text_lines(), separator, skip_initial_space=skip_initial_space)
        return _remove_print_layout(lines) if is_printed else lines

    return read_table(iter_lines, options)


def _is_horizontal_rule(cells: list[str]) -> bool:
    return bool(_HORIZONTAL_RULE.fullmatch(" ".join(cells)))


def _remove_print_layout(lines: Iterable[Line]) -> Iterator[Line]:
    """Remove the rules and the padding of a table that was printed as text, as SAP lists and SQL clients are."""
    for row_number, cells in lines:
        if not _is_horizontal_rule(cells):
            yield row_number, [cell.strip() for cell in cells]


def _detect_separator(sample: list[str], options: ReadOptions) -> str:
    if sample and DUMP_SEPARATOR in sample[0] and sample[0].rstrip("\r\n").endswith(DUMP_LINE_TERMINATOR):
        return DUMP_SEPARATOR
    return max(CANDIDATE_SEPARATORS, key=lambda separator: _score_separator(sample, separator, options))


def _score_separator(sample: list[str], separator: str, options: ReadOptions) -> tuple[int, int, int]:
    """Return a sort key that is greatest for the most likely separator.

    A separator that produces a header is scored by its count of recognized column names, then by its width.
    Any other scores lower, by the largest count of lines that have the same width, then by that width.
    """
    lines = _split_sample(sample, separator)
    header_index = find_header_index(lines, options.columns)
    if header_index is not None:
        _, header = lines[header_index]
        return 1 + count_recognized_names(header), len(header), 0
    line_counts_by_width = Counter(len(cells) for _, cells in lines if len(cells) > 1)
    return max(((0, line_count, width) for width, line_count in line_counts_by_width.items()), default=(0, 0, 0))


def _split_sample(sample: list[str], separator: str) -> list[Line]:
    """Return the non-blank lines of `sample`, up to the first CSV error."""
    lines: list[Line] = []
    # A wrong separator can cause a quoting error, and so can a sample that ends inside a quoted cell.
    with suppress(InvalidArgument):
        lines.extend(skip_blank_lines(_split_lines(sample, separator, strict=False)))
    return lines


def _split_lines(
    text_lines: Iterable[str], separator: str, *, skip_initial_space: bool = False, strict: bool = True
) -> Iterator[Line]:
    """Split the text into rows of cells. A row's number is the 1-based number of the text line on which it starts."""
    if len(separator) > 1:
        for row_number, text_line in enumerate(text_lines, 1):
            yield row_number, text_line.rstrip("\r\n").removesuffix(DUMP_LINE_TERMINATOR).split(separator)
        return
    reader = csv.reader(text_lines, delimiter=separator, skipinitialspace=skip_initial_space, strict=strict)
    row_number = 1
    try:
        for cells in reader:
            yield row_number, cells
            row_number = reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgument(f"row {row_number} is not valid CSV ({error}): check its quotation marks") from None
