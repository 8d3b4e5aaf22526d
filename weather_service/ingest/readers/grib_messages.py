"""Access to the messages of a GRIB file, on disk or at a URL."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING, Any, NamedTuple

import eccodes

from weather_service.ingest.readers.source import Source
from weather_service.ingest.readers.validation import TRUNCATED_MESSAGE

if TYPE_CHECKING:
    from weather_service.ingest.readers.remote import RemoteObject

HEADER_BYTES = 2048  # includes every section before the bitmap
MAX_SMALL_MESSAGE_BYTES = 16 * 1024  # fetching such a message takes less time than another request
READ_AHEAD_BYTES = 1024**2
MESSAGE_BATCH_SIZE = 10

type ReadMessages = Callable[[Sequence[Sequence[int]]], Iterator[bytes]]
"""Takes the offset and the length of each message."""


class MessageHeader(NamedTuple):
    message: Any
    """An ecCodes handle, which is valid until the next header is read. It may lack the values."""
    offset: int
    length: int


@contextmanager
def release_on_exit(message: Any) -> Generator[Any]:
    try:
        yield message
    finally:
        eccodes.codes_release(message)


@contextmanager
def open_message_reader(source: Source) -> Generator[ReadMessages]:
    if remote := source.remote:
        yield lambda byte_ranges: (
            data
            for batch in batched(byte_ranges, MESSAGE_BATCH_SIZE, strict=False)
            for data in remote.read_ranges(batch)
        )
    else:
        with open(source.location, "rb") as file:
            yield lambda byte_ranges: (os.pread(file.fileno(), length, offset) for offset, length in byte_ranges)


def iter_headers(source: Source) -> Iterator[MessageHeader]:
    return _iter_remote_headers(source, source.remote) if source.remote else _iter_local_headers(source)


def _iter_local_headers(source: Source) -> Iterator[MessageHeader]:
    with open(source.location, "rb") as file:
        try:
            while (message := eccodes.codes_grib_new_from_file(file)) is not None:
                with release_on_exit(message):
                    offset = eccodes.codes_get_long(message, "offset")
                    yield MessageHeader(message, offset, eccodes.codes_get_message_size(message))
        except eccodes.PrematureEndOfFileError as error:
            raise source.make_error(TRUNCATED_MESSAGE) from error


def _iter_remote_headers(source: Source, remote: RemoteObject) -> Iterator[MessageHeader]:
    """Fetch only the start of each message, unless messages are small. Padding may separate messages."""
    buffer, size = remote.read_prefix(HEADER_BYTES)
    buffer_offset, offset, length = 0, 0, 0

    def read_at(start: int, byte_count: int) -> bytes:
        nonlocal buffer, buffer_offset
        if min(start + byte_count, size) > buffer_offset + len(buffer):
            fetch_bytes = max(byte_count, READ_AHEAD_BYTES if length <= MAX_SMALL_MESSAGE_BYTES else 2 * HEADER_BYTES)
            buffer_offset, [buffer] = start, remote.read_ranges([(start, min(fetch_bytes, size - start))])
        return buffer[start - buffer_offset : start - buffer_offset + byte_count]

    while offset < size:
        if (padding := read_at(offset, HEADER_BYTES).find(b"GRIB")) < 0:
            offset += HEADER_BYTES - len(b"GRI")
            continue
        offset += padding
        header = read_at(offset, HEADER_BYTES)
        length = parse_message_length(header, lambda start, byte_count: read_at(offset + start, byte_count))  # noqa: B023
        if offset + length > size or length < len(b"GRIB....7777"):
            raise source.make_error(TRUNCATED_MESSAGE)
        with release_on_exit(eccodes.codes_new_from_message(header[:length], partial=length > len(header))) as message:
            yield MessageHeader(message, offset, length)
        offset += length


def parse_message_length(header: bytes, read_at: Callable[[int, int], bytes]) -> int:
    """ECMWF encodes a GRIB 1 length above 8 MiB in units of 120 bytes, and corrects it in the data section."""
    if header[7:8] != b"\x01":
        return int.from_bytes(header[8:16])
    length = int.from_bytes(header[4:7])
    if length < 0x800000:
        return length
    offset = 8 + int.from_bytes(header[8:11])
    for is_present in (header[15] & 0x80, header[15] & 0x40):  # the grid and the bitmap sections
        offset += int.from_bytes(read_at(offset, 3)) if is_present else 0
    correction = int.from_bytes(read_at(offset, 3))
    return (length & 0x7FFFFF) * 120 - correction + 4 if correction < 120 else length
