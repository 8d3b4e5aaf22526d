"""Writes snapshots in the background, with a debounce delay.

A snapshot is due once its checksum has been unchanged for MIN_DEBOUNCE_SECONDS. That delay doubles with each
snapshot of the subtree, so a tree that keeps changing gets a few, and then at most one per MAX_DEBOUNCE_SECONDS.
"""

from common.concurrency import map_in_batches
from common.store import Put, Store
from component_service.domain import timestamps
from component_service.domain.records import LEDGER, ComponentRecord
from component_service.domain.snapshots import SUBTREE, Snapshot, SnapshotKind, compress_messages, encode_snapshot
from component_service.queries.children import build_children_snapshot
from component_service.queries.subtree import SubtreeQuery, SubtreeReader
from component_service.storage.snapshots import (
    MIN_DEBOUNCE_SECONDS,
    Candidate,
    SnapshotQueue,
    get_component_with_snapshot,
)

MAX_DEBOUNCE_SECONDS = 3600


class SnapshotWriter:
    def __init__(self, store: Store, queue: SnapshotQueue, subtree_reader: SubtreeReader) -> None:
        self._store, self._candidates, self._subtree_reader = store, queue.candidates, subtree_reader

    async def write_due_snapshots(self) -> None:
        """Write one at a time, which leaves the store's capacity to RPCs."""
        time = timestamps.get_current_time()
        for candidate in [candidate for candidate in self._candidates.values() if candidate.is_due(time)]:
            await self._process_candidate(candidate, time)

    async def flush(self) -> None:
        """Write the snapshot of every candidate, even if it is not due."""
        await map_in_batches(self._process_candidate, list(self._candidates.values()))

    async def _process_candidate(self, candidate: Candidate, time: int = timestamps.MAX_TIME) -> None:
        """Dequeue `candidate`, and write its snapshot. If it is not due at `time`, queue it again instead."""
        id, kind = key = candidate.id, candidate.kind
        if self._candidates.get(key) != candidate:
            return
        del self._candidates[key]
        root, previous = await get_component_with_snapshot(self._store, id, kind)
        if kind.get_checksum(root) != candidate.checksum or (previous and previous.is_current(root, kind)):
            return  # a change or the next read queues it again, or another server has written its snapshot
        generation = previous.generation if previous else 0
        candidate = candidate._replace(debounce_seconds=min(MIN_DEBOUNCE_SECONDS << generation, MAX_DEBOUNCE_SECONDS))
        if candidate.is_due(time):
            await self._write_snapshot(root, kind, generation + 1)
        else:
            self._candidates.setdefault(key, candidate)

    async def _write_snapshot(self, root: ComponentRecord, kind: SnapshotKind, generation: int) -> None:
        """The put needs no condition: if it replaces a newer snapshot, the next read queues `root` again."""
        if kind is SUBTREE:
            messages = await self._subtree_reader.build_messages(SubtreeQuery(root.id), root)
        else:
            messages = await build_children_snapshot(self._store, root)
        if messages:
            snapshot = Snapshot(kind.get_checksum(root), generation, compress_messages(messages, kind))
            await self._store.write(Put(LEDGER, encode_snapshot(root, kind, snapshot)))
