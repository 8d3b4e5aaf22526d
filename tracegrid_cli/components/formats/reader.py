"""Opens a parts list, and detects its format from its content."""

import re
import shutil
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from common.errors import InvalidArgument
from tracegrid_cli.components.formats.delimited import read_delimited
from tracegrid_cli.components.formats.json_objects import is_json_object, read_json_document, read_json_lines
from tracegrid_cli.components.formats.options import ReadOptions
from tracegrid_cli.components.formats.table import PartsList
from tracegrid_cli.components.formats.workbook import read_workbook

MAX_LINE_LENGTH = 1_000_000
MAX_JSON_DOCUMENT_BYTES = 1024**3
WORKBOOK_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # ZIP and OLE2

_JSON_PREFIX = re.compile(r'\s*(\{\s*"|\[\s*(\{|\]\s*\Z))')


@contextmanager
def open_parts_list(path: Path, options: ReadOptions) -> Generator[PartsList]:
    """Yield a PartsList whose rows are parsed lazily. The first error raises InvalidArgument with its row number."""
    with ExitStack() as stack:
        try:
            # Format detection needs a seekable file, which a pipe is not.
            seekable_path = path if path.is_file() else _copy_to_temporary_file(path, stack)
            yield _read_parts_list(seekable_path, options, stack)
        except InvalidArgument as error:
            raise InvalidArgument(f"{path}: {error}") from None
        except UnicodeError:
            encoding = options.encoding.removesuffix("-sig")
            raise InvalidArgument(
                f"{path} is not valid {encoding} text: specify its --encoding, such as cp1252 or utf-16"
            ) from None


def _read_parts_list(path: Path, options: ReadOptions, stack: ExitStack) -> PartsList:
    with path.open("rb") as binary_file:
        if binary_file.read(4) in WORKBOOK_SIGNATURES:
            return read_workbook(path, options)
    try:
        text_file = stack.enter_context(path.open(encoding=options.encoding, newline=""))
    except LookupError:
        raise InvalidArgument(f"--encoding {options.encoding!r} is not the name of a text encoding") from None
    prefix = text_file.read(MAX_LINE_LENGTH)
    if not _JSON_PREFIX.match(prefix):
        return read_delimited(partial(_iter_text_lines, text_file), options)
    if is_json_object(re.split(r"[\r\n]", prefix.lstrip(), maxsplit=1)[0]):
        return read_json_lines(partial(_iter_text_lines, text_file), options)
    if (size_bytes := path.stat().st_size) > MAX_JSON_DOCUMENT_BYTES:
        raise InvalidArgument(f"the JSON document has {size_bytes:,} bytes, over the limit of 1 GiB: use JSON Lines")
    return read_json_document(prefix + text_file.read(), options)


def _iter_text_lines(file: TextIO) -> Iterator[str]:
    """Yield the lines of `file`, starting from offset 0."""
    file.seek(0)
    for row_number, text_line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH), ""), 1):
        if len(text_line) == MAX_LINE_LENGTH:
            raise InvalidArgument(f"row {row_number} is longer than {MAX_LINE_LENGTH:,} characters")
        yield text_line


def _copy_to_temporary_file(path: Path, stack: ExitStack) -> Path:
    temporary_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tracegrid-")), "parts-list")
    with path.open("rb") as source, temporary_path.open("wb") as destination:
        shutil.copyfileobj(source, destination)
    return temporary_path
