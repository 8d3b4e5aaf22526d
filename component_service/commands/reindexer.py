"""Rewrites the index attributes of a moved component's descendants.

A task is idempotent and can be interrupted. Stale index attributes affect only query latency, not query results.
"""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import batched

from prometheus_client import Gauge

from common.concurrency import gather_or_cancel
from common.store import ConditionFailed, Delete, Equal, Less, Store, Update
from component_service.domain.ledger_keys import make_reindex_subject, parse_entry_key
from component_service.domain.paths import TreePosition, compute_position
from component_service.domain.records import COMPONENTS, LEDGER, LedgerEntry
from component_service.storage.components import (
    get_ancestor_path,
    get_components,
    get_linked_components,
    load_ancestors,
    require_components,
    transact_get_components,
)
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.traversal import read_subtree_links

REINDEX_BATCH_SIZE = 50
MAX_THROTTLE_DELAY_SECONDS = 1

REINDEX_BACKLOG = Gauge(
    "tracegrid_reindex_backlog", "Moved components whose descendants have stale paths", multiprocess_mode="livemax"
)


class Reindexer:
    def __init__(self, store: Store, shard_count: int) -> None:
        self._store, self._shard_count = store, shard_count

    async def list_tasks(self) -> list[LedgerEntry]:
        """Return the pending tasks in random order, which distributes them over servers without coordination."""
        queries = [LEDGER.query(make_reindex_subject(shard)) for shard in range(1, self._shard_count + 1)]
        tasks = [task for entries in await gather_or_cancel(map(self._store.query, queries)) for task in entries]
        REINDEX_BACKLOG.set(len(tasks))
        random.shuffle(tasks)
        return tasks

    async def run_task(self, task: LedgerEntry) -> None:
        task_key = LEDGER.get_key(task)
        if await self._store.get(LEDGER, task_key) is not None:
            positions = await retry_until_consistent(self._read_descendant_positions, parse_entry_key(task).suffix)
            batches = list(batched(positions, REINDEX_BATCH_SIZE, strict=False))
            random.shuffle(batches)
            for ids in batches:
                start_time = time.monotonic()
                await self._reindex_batch(ids, positions)
                # Throttle to a 50% duty cycle, which leaves store capacity for RPCs.
                await asyncio.sleep(min(time.monotonic() - start_time, MAX_THROTTLE_DELAY_SECONDS))
            with suppress(ConditionFailed):  # the component moved again, and a newer task has replaced this one
                await self._store.write(Delete(LEDGER, task_key, Equal("clock", task.clock)))
        REINDEX_BACKLOG.dec()

    async def _read_descendant_positions(self, id: str) -> dict[str, TreePosition]:
        """Compute positions from an ancestor path and a subtree that are from one state of the store.

        Otherwise, a component that is no longer a descendant could be given an incorrect path with a newer version.
        """
        unverified = await get_components(self._store, [id])
        (component,) = require_components(unverified)
        await load_ancestors(self._store, unverified, [component])
        path_ids = [record.id for record in get_ancestor_path(unverified, component)]
        snapshot = await transact_get_components(self._store, path_ids)
        subtree_root = require_components(snapshot)[-1]
        positions = {id: compute_position(get_ancestor_path(snapshot, subtree_root))}
        for link in await read_subtree_links(self._store, subtree_root):
            positions[link.id] = positions[link.parent_id].get_child_position(link.id, link.linked_at)
        del positions[id]
        return positions

    async def _reindex_batch(self, ids: Sequence[str], positions: Mapping[str, TreePosition]) -> None:
        components = await retry_until_consistent(get_linked_components, self._store, ids)
        stale_ids = [record.id for record in components if record.path_version < positions[record.id].path_version]
        await gather_or_cancel(self._write_position(id, positions[id]) for id in stale_ids)

    async def _write_position(self, id: str, position: TreePosition) -> None:
        attributes = position.get_index_attributes(id, self._shard_count)
        with suppress(ConditionFailed):  # the stored path is at least as new
            await self._store.write(Update(COMPONENTS, (id,), attributes, Less("path_version", position.path_version)))
