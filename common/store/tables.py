"""Declarations of tables, indexes and queries, which both backends interpret."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

type Key = tuple[str, ...]
"""The partition key, then the sort key if the table has one."""


class Record(msgspec.Struct, frozen=True, gc=False):
    """One stored item. Subclasses declare its attributes, and `msgspec.field(name=...)` their stored names.

    A field is a str, int, bool, bytes, dict[str, str], tuple[str, ...] or tuple[int, ...], and may be optional.
    None is stored as an absent attribute, which also excludes the item from any index on that attribute.
    """


class Between(msgspec.Struct, frozen=True):
    """Sort keys from `low` to `high`, inclusive."""

    low: str
    high: str


class Prefix(msgspec.Struct, frozen=True):
    """Sort keys that begin with `text`."""

    text: str


type SortRange = Between | Prefix

ALL_SORT_KEYS = Prefix("")


@dataclass(frozen=True)
class Index[R: Record]:
    """A global secondary index that projects its keys and the fields of `record`. It is eventually consistent."""

    name: str
    record: type[R]
    key: tuple[str, str]


@dataclass(frozen=True)
class Table[R: Record]:
    """`key` names the fields of the partition key and, if there is one, the sort key. Both are strings."""

    name: str
    record: type[R]
    key: tuple[str] | tuple[str, str]
    indexes: tuple[Index[Any], ...] = ()
    deletion_protection: bool = False
    """Whether DynamoDB creates the table with deletion protection on."""
    has_final_batch_writes: bool = False
    """Whether a key is never written again after `put_many` or `delete_many`, so that a stalled batch can be hedged."""
    has_eventual_gets: bool = False
    """Whether a non-transactional get may return a stale item, which halves its price on DynamoDB."""
    is_projection: bool = False

    def project[Row: Record](self, record: type[Row]) -> Table[Row]:
        """Return a read-only view that decodes only the fields of `record`, which include the key."""
        return Table(self.name, record, self.key, is_projection=True)

    def get_key(self, record: R) -> Key:
        key = self.key
        return (getattr(record, key[0]),) if len(key) == 1 else (getattr(record, key[0]), getattr(record, key[1]))

    def query(self, partition: str, sort: SortRange = ALL_SORT_KEYS, *, page_size: int | None = None) -> Query[R]:
        return Query(self, None, self.record, partition, sort, page_size)

    def query_index[Row: Record](
        self, index: Index[Row], partition: str, sort: SortRange = ALL_SORT_KEYS, *, page_size: int | None = None
    ) -> Query[Row]:
        return Query(self, index, index.record, partition, sort, page_size)


class Query[R: Record](msgspec.Struct, frozen=True):
    """A sort key range in one partition of a table or an index, ordered by the sort key's UTF-8 bytes."""

    table: Table[Any]
    index: Index[R] | None
    record: type[R]
    partition: str
    sort: SortRange
    page_size: int | None


def cache_per_record_type[T](function: Callable[[type[Record]], T]) -> Callable[[type[Record]], T]:
    """`functools.cache`, typed for record classes."""
    return cache(function)


@cache_per_record_type
def get_stored_names(record_type: type[Record]) -> dict[str, str]:
    """Map each Python field name to its stored attribute name."""
    return {field.name: field.encode_name for field in msgspec.structs.fields(record_type)}
