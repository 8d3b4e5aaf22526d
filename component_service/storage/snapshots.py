"""Reads snapshots, and queues the components that need one."""

from dataclasses import replace
from typing import NamedTuple

from common.errors import DataLoss
from common.store import Store
from component_service.domain import timestamps
from component_service.domain.ledger_keys import make_snapshot_key
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord
from component_service.domain.snapshots import SUBTREE, Snapshot, SnapshotKind, decode_snapshot
from component_service.storage.components import get_component, make_not_found_error

MIN_DEBOUNCE_SECONDS = 5
MIN_ROW_COUNT_AFTER_WRITE = 100
MAX_ROW_COUNT = 40_000  # a row takes about 10 bytes of an item
MAX_CANDIDATES = 100_000

# An eventually consistent read costs half as much, and at worst returns a stale snapshot, which is not used.
_SNAPSHOTS = replace(LEDGER, has_eventual_gets=True)


async def get_component_with_snapshot(
    store: Store, id: str, kind: SnapshotKind
) -> tuple[ComponentRecord, Snapshot | None]:
    """Read both in one request. The snapshot may be stale, and is None if it is absent or corrupt."""
    key = make_snapshot_key(id, kind.entry_kind)
    try:
        (root,), (entry,) = await store.get_from_tables([(COMPONENTS, [(id,)]), (_SNAPSHOTS, [key])])
    except DataLoss:
        return await get_component(store, id), None  # raises again if the corrupt item is the component
    if root is None:
        raise make_not_found_error(id)
    return root, entry and decode_snapshot(entry)


class Candidate(NamedTuple):
    """A component that has had `checksum` since the wall time `unchanged_since`."""

    id: str
    kind: SnapshotKind
    checksum: int
    unchanged_since: int
    debounce_seconds: int = MIN_DEBOUNCE_SECONDS

    def is_due(self, time: int) -> bool:
        return time >= self.unchanged_since + self.debounce_seconds * 10**6


class SnapshotQueue:
    """One server's candidates. It is not durable, because a read that finds no snapshot adds its component."""

    def __init__(self) -> None:
        self.candidates: dict[tuple[str, SnapshotKind], Candidate] = {}

    def add_component(self, root: ComponentRecord, kind: SnapshotKind) -> None:
        queued, checksum = self.candidates.get((root.id, kind)), kind.get_checksum(root)
        if (queued is None or queued.checksum != checksum) and len(self.candidates) < MAX_CANDIDATES:
            unchanged_since = min(root.clock, timestamps.get_current_time())  # a clock can be ahead of the wall time
            self.candidates[root.id, kind] = Candidate(root.id, kind, checksum, unchanged_since)

    def add_subtree(self, root: ComponentRecord) -> None:
        if 0 < sum(root.descendant_counts) <= MAX_ROW_COUNT:
            self.add_component(root, SUBTREE)

    def add_changed_tree(self, root: ComponentRecord) -> None:
        """A small tree is cheap to read, and is usually about to be attached, so it waits for its first read."""
        if sum(root.descendant_counts) >= MIN_ROW_COUNT_AFTER_WRITE:
            self.add_subtree(root)
