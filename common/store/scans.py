"""Declarations of table scans. Fields are identified by their Python names, not their stored names."""

from collections.abc import Callable

from msgspec import Struct

from common.store.tables import Record, Table

MAX_PUSHED_VALUES = 8
"""A condition with more values is not sent to the backend, whose cost per item grows with their number."""


class OneOf(Struct, frozen=True):
    """The string field `field` is stored, and equals one of `values`."""

    field: str
    values: tuple[str, ...]


class KeyPrefix(Struct, frozen=True):
    """The partition key starts with `text`."""

    text: str


class MapEntry(Struct, frozen=True):
    """The map `field` has the key `name`. Unless `values` is empty, its value is one of them."""

    field: str
    name: str
    values: tuple[str, ...] = ()


type ScanCondition = OneOf | KeyPrefix | MapEntry


class ValuePredicate(Struct, frozen=True):
    """The string field `field`, or its entry `name` if it is a map, is stored, and `evaluate` is not False for it."""

    field: str
    evaluate: Callable[[str], bool | None]
    name: str = ""


class Scan[R: Record](Struct, frozen=True):
    """A strongly consistent read of one of a table's `segment_count` disjoint segments, in no specified order.

    `conditions` and `predicates` are a prefilter. Every item that passes it is returned, and others may be too, so the
    caller must evaluate its own predicate. The database evaluates `conditions`. An embedded backend also applies
    `predicates`, to avoid decoding whole items.
    """

    table: Table[R]
    conditions: tuple[ScanCondition, ...] = ()
    predicates: tuple[ValuePredicate, ...] = ()
    segment: int = 0
    segment_count: int = 1

    def list_pushed_conditions(self) -> list[ScanCondition]:
        """Return `conditions`, weakened so that none has more than MAX_PUSHED_VALUES values."""
        pushed: list[ScanCondition] = []
        for condition in self.conditions:
            if isinstance(condition, KeyPrefix) or len(condition.values) <= MAX_PUSHED_VALUES:
                pushed.append(condition)
            elif isinstance(condition, MapEntry):
                pushed.append(MapEntry(condition.field, condition.name))
        return pushed
