"""DynamoDB's limits and capacity units. SQLite has the same item and key limits, so data can be copied both ways."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from common.errors import InvalidArgument
from common.store.tables import Key, Record, Table, get_stored_names

MAX_ITEM_BYTES = 400_000
MAX_PARTITION_KEY_BYTES = 2048
MAX_SORT_KEY_BYTES = 1024
MAX_TRANSACTION_ITEMS = 100
MAX_TRANSACTION_BYTES = 4_000_000
MAX_BATCH_GET_KEYS = 100
MAX_BATCH_WRITE_ITEMS = 25
MAX_PAGE_BYTES = 1024 * 1024

WRITE_UNIT_BYTES = 1024
READ_UNIT_BYTES = 4096


def validate_key(key: Key) -> None:
    for value, max_bytes in zip(key, (MAX_PARTITION_KEY_BYTES, MAX_SORT_KEY_BYTES), strict=False):
        if not 0 < len(value.encode()) <= max_bytes:
            raise InvalidArgument(f"a store key must have 1 to {max_bytes} bytes, not {len(value.encode())}")


def validate_keys(keys: Sequence[Key]) -> None:
    if not are_short_keys(chain.from_iterable(keys)):
        for key in keys:
            validate_key(key)


def are_short_keys(texts: Iterable[str]) -> bool:
    """Return whether each of `texts` is valid both as a partition key and as a sort key. The loop runs in C."""
    sizes = set(map(len, map(str.encode, texts)))
    return 0 not in sizes and max(sizes, default=0) <= MAX_SORT_KEY_BYTES


def validate_transaction(items: Sequence[tuple[Table[Any], Key]], max_item_count: int = MAX_TRANSACTION_ITEMS) -> None:
    if not 0 < len(items) <= max_item_count:
        raise InvalidArgument(f"a transaction must have 1 to {max_item_count} items, not {len(items)}")
    if len({(table.name, key) for table, key in items}) < len(items):
        raise InvalidArgument("a transaction must not contain the same item twice")
    validate_keys([key for _, key in items])


def compute_max_transaction_bytes(max_item_count: int) -> int:
    return MAX_TRANSACTION_BYTES * max_item_count // MAX_TRANSACTION_ITEMS


def compute_item_bytes(record: Record) -> int:
    """Return the item size that DynamoDB uses for billing."""
    attributes = ((name, getattr(record, field)) for field, name in get_stored_names(type(record)).items())
    return sum(len(name) + _compute_value_bytes(value) for name, value in attributes if value is not None)


def compute_write_units(size_bytes: int) -> int:
    return math.ceil(size_bytes / WRITE_UNIT_BYTES)


def _compute_value_bytes(value: object) -> int:
    match value:
        case str():
            return len(value.encode())
        case bytes():
            return len(value)
        case bool():
            return 1
        case dict():
            return 3 + sum(1 + _compute_value_bytes(name) + _compute_value_bytes(text) for name, text in value.items())
        case tuple():
            return 3 + sum(1 + _compute_value_bytes(element) for element in value)
        case _:
            return 1 + math.ceil(len(str(value).strip("-0")) / 2)
