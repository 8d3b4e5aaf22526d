"""Builds Component messages and page tokens, and keeps responses within a default gRPC client's size limit."""

import base64
from collections.abc import Iterable, Iterator

import msgspec
from google.protobuf.message import Message
from xxhash import xxh3_64_intdigest

from common.errors import InvalidArgument
from component_service.domain.limits import MAX_MESSAGE_BYTES
from component_service.domain.records import ChildRow, ComponentRecord
from tracegrid.components.v1.components_pb2 import Component


def fill_component(
    message: Component, record: ComponentRecord | ChildRow, parent_id: str | None, slot: str
) -> Component:
    """Fill and return the empty `message`. `parent_id` and `slot` may be from another event time than `record`.

    Filling a response's own submessage avoids a copy, and assignment is a third faster than keyword arguments.
    """
    message.id, message.type, message.etag = record.id, record.type, str(record.version)
    message.parent_id, message.slot = parent_id or "", slot
    if counts := record.descendant_counts:
        message.child_count, message.descendant_count = counts[0], sum(counts)
    if record.subtree_hold_count:
        message.held_below = record.subtree_hold_count
    attributes = message.attributes
    for name, value in record.attributes.items():
        attributes[name] = value
    return message


def build_component_with_lots(record: ComponentRecord) -> Component:
    message = fill_component(Component(), record, record.parent_id, record.slot)
    if record.lots:
        message.lots.extend(record.lots)
    return message


def batch_by_message_size[M: Message](items: Iterable[M]) -> Iterator[list[M]]:
    """Yield `items` in batches. A batch ends with the item that brings its size to MAX_MESSAGE_BYTES."""
    batch: list[M] = []
    batch_bytes = 0
    for item in items:
        if batch and batch_bytes >= MAX_MESSAGE_BYTES:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += item.ByteSize()
    if batch:
        yield batch


def encode_page_token(scope: object, cursor: object) -> str:
    """Return a token for `cursor` that is valid only with `scope`, which identifies the query.

    Callers keep tokens across a server upgrade, so the encodings of `scope` and `cursor` must not change.
    """
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((_hash_scope(scope), cursor))).decode()


def decode_page_token[T](page_token: str, scope: object, initial_cursor: T) -> T:
    """Return the token's cursor, as the type of `initial_cursor`. If `page_token` is empty, return `initial_cursor`."""
    if not page_token:
        return initial_cursor
    try:
        scope_hash, cursor = msgspec.msgpack.decode(base64.urlsafe_b64decode(page_token), type=tuple[int, object])
        if scope_hash == _hash_scope(scope):
            return msgspec.convert(cursor, type(initial_cursor))
    except ValueError, msgspec.DecodeError, RecursionError:
        pass
    raise InvalidArgument("page_token is not the next_page_token of an earlier page of the same request")


def _hash_scope(scope: object) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode(scope))
