"""Buffers a stream of protobuf messages in a temporary file, so that nothing is sent or written until it has ended."""

import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import cast

from google.protobuf.message import Message
from google.protobuf.proto import parse_length_prefixed, serialize_length_prefixed


class MessageBuffer[M: Message]:
    """A file of length-prefixed messages. It can be iterated repeatedly, but iterators share one file offset."""

    def __init__(self, message_type: type[M], file: BytesIO) -> None:
        self._message_type, self._file = message_type, file

    def __iter__(self) -> Iterator[M]:
        self._file.seek(0)
        while (message := parse_length_prefixed(self._message_type, self._file)) is not None:
            yield message


@contextmanager
def buffer_on_disk[M: Message](message_type: type[M], messages: Iterable[M]) -> Generator[MessageBuffer[M]]:
    """Write all of `messages` to a temporary file, which is deleted on exit."""
    with tempfile.TemporaryFile() as temporary_file:
        file = cast("BytesIO", temporary_file)  # protobuf annotates BytesIO, but documents support for any buffered I/O
        for message in messages:
            serialize_length_prefixed(message, file)
        file.flush()
        yield MessageBuffer(message_type, file)
