"""Write operations and their conditions. Fields are identified by their Python names, not their stored names."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from common.store.tables import Key, Record, Table


class Absent(Struct, frozen=True, gc=False):
    """No item has this key."""

    def is_satisfied_by(self, stored: Record | None) -> bool:
        return stored is None


class Equal(Struct, frozen=True, gc=False):
    """The item exists, and `field` equals `value`."""

    field: str
    value: str | int | bytes

    def is_satisfied_by(self, stored: Record | None) -> bool:
        return stored is not None and getattr(stored, self.field) == self.value


class Less(Struct, frozen=True, gc=False):
    """The item exists, and `field` is less than `value`."""

    field: str
    value: int

    def is_satisfied_by(self, stored: Record | None) -> bool:
        return stored is not None and getattr(stored, self.field) < self.value


type Condition = Absent | Equal | Less


class Put(Struct, frozen=True, gc=False):
    table: Table[Any]
    record: Record
    condition: Condition | None = None

    @property
    def key(self) -> Key:
        return self.table.get_key(self.record)


class Update(Struct, frozen=True, gc=False):
    """Sets only the fields in `changes`. `condition` is required, because DynamoDB would create a missing item."""

    table: Table[Any]
    key: Key
    changes: Mapping[str, Any]
    condition: Equal | Less


class Delete(Struct, frozen=True, gc=False):
    table: Table[Any]
    key: Key
    condition: Condition | None = None


class ConditionCheck(Struct, frozen=True, gc=False):
    """Writes nothing, but fails its transaction unless `condition` is satisfied."""

    table: Table[Any]
    key: Key
    condition: Condition


type Operation = Put | Update | Delete | ConditionCheck


def is_replay_safe(operation: Put | Update | Delete) -> bool:
    """Return whether `operation` falsifies its own condition permanently, so that a late copy of it changes nothing.

    An integer in a condition is a version, which only increases. Absence and other values can recur.
    """
    condition = operation.condition
    if not isinstance(condition, Equal | Less) or not isinstance(condition.value, int):
        return False
    if isinstance(operation, Delete):
        return True
    if isinstance(operation, Put):
        new_version = getattr(operation.record, condition.field)
    else:
        new_version = operation.changes.get(condition.field)
    min_new_version = condition.value + 1 if isinstance(condition, Equal) else condition.value
    return new_version is not None and bool(new_version >= min_new_version)
