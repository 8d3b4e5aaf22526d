"""The base class of the changes that a write consists of."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from msgspec import Struct

from component_service.commands.builder import TransactionBuilder
from component_service.commands.read_set import ReadSet


class Change(Struct, frozen=True, tag_field="change", omit_defaults=True):
    """A validated operation that is never split across transactions.

    Its tag, encoded field names and defaults are inputs to the stored request digest, which identifies a retry.
    """

    can_be_rejected: ClassVar[bool] = True
    """If False, the first transaction of a write need not validate the change in advance."""

    def declare_reads(self, read_set: ReadSet) -> None:
        """Add everything that `apply_to` reads to `read_set`."""
        raise NotImplementedError

    def apply_to(self, builder: TransactionBuilder) -> str | None:
        """Write to `builder`, or raise a TracegridError. A result other than None is appended to `Receipt.results`."""
        raise NotImplementedError


def collect_reads(changes: Iterable[Change]) -> ReadSet:
    read_set = ReadSet()
    for change in changes:
        change.declare_reads(read_set)
    return read_set


def select_changes_for_ids(changes: Sequence[Change], ids: Iterable[str]) -> list[Change]:
    """Return the first change that reads each of `ids`, and transitively the same for the ids that those changes read.

    If one of `changes` creates a component or a hold, it is the first that reads it. The order is preserved.
    """
    read_sets = [collect_reads([change]) for change in changes]
    id_sets = [read_set.component_ids | read_set.lot_ids | read_set.hold_ids for read_set in read_sets]
    first_indexes = {id: index for index in reversed(range(len(changes))) for id in id_sets[index]}
    selected_indexes: set[int] = set()
    while new_indexes := {first_indexes[id] for id in ids if id in first_indexes} - selected_indexes:
        selected_indexes |= new_indexes
        ids = [id for index in new_indexes for id in id_sets[index]]
    return [changes[index] for index in sorted(selected_indexes)]
