"""Writes a tile's blocks: complete blocks unconditionally, and partial ones by a compare-and-swap merge."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, starmap

import numpy as np

from common.concurrency import gather_or_cancel
from common.errors import DataLoss
from common.retry import Backoff, retry_bulk_write
from common.store import Absent, ConditionFailed, Equal, Put, Store, Table
from weather_service.domain.months import get_hour_count
from weather_service.domain.series import merge_blocks
from weather_service.ingest.costs import Cost, compute_cost
from weather_service.ingest.rounding import Rounding
from weather_service.ingest.tiles import BlockTuple, EncodedBlocks
from weather_service.storage.catalog import Block
from weather_service.storage.codec import decode_block, encode_block

PUT_BATCH_SIZE = 2000
MERGE_BATCH_SIZE = 128


@dataclass(frozen=True)
class WriteCounts:
    cost: Cost = field(default_factory=Cost)
    """Of the blocks that were written. A merge that changes nothing writes nothing."""
    stored_value_count: int = 0
    discarded_value_count: int = 0
    """Provisional values for hours that already had a final value."""

    def __add__(self, other: WriteCounts) -> WriteCounts:
        return WriteCounts(
            self.cost + other.cost,
            self.stored_value_count + other.stored_value_count,
            self.discarded_value_count + other.discarded_value_count,
        )


async def write_blocks(
    store: Store, table: Table[Block], blocks: EncodedBlocks, rounding: Rounding | None
) -> WriteCounts:
    for batch in batched(starmap(Block, blocks.complete), PUT_BATCH_SIZE, strict=False):
        await retry_bulk_write(partial(store.put_many, table, batch))
    merger = _BlockMerger(store, table, rounding)
    for batch in batched(starmap(Block, blocks.partial), MERGE_BATCH_SIZE, strict=False):
        await retry_bulk_write(partial(merger.merge_batch, batch))
    discarded_count = sum(merger.discarded_counts.values())
    cost = compute_cost(blocks.complete + merger.written_blocks)
    return WriteCounts(cost, blocks.value_count - discarded_count, discarded_count)


@dataclass(frozen=True)
class _BlockMerger:
    store: Store
    table: Table[Block]
    rounding: Rounding | None
    written_blocks: list[BlockTuple] = field(default_factory=list)
    discarded_counts: dict[tuple[str, str], int] = field(default_factory=dict)
    """By block key, so that a retry does not count a value twice."""

    async def merge_batch(self, blocks: Sequence[Block]) -> None:
        backoff = Backoff()
        while True:
            stored = await self.store.get_many(self.table, [self.table.get_key(block) for block in blocks])
            results = await gather_or_cancel(map(self._try_merge, blocks, stored, strict=True))
            blocks = [block for block in results if block is not None]
            if not blocks:
                return
            if len(blocks) < len(stored):
                backoff.reset_deadline()
            await backoff.wait(f"concurrent loads keep updating {blocks[0].measure_month} of the cell {blocks[0].cell}")

    async def _try_merge(self, new: Block, old: Block | None) -> Block | None:
        """Return `new` if it must be retried because a concurrent writer changed the stored block."""
        data = new.data if old is None else self._merge_block_data(old, new)
        if old is None or data != old.data:
            condition = Absent() if old is None else Equal("data", old.data)
            try:
                await self.store.write(Put(self.table, Block(new.cell, new.measure_month, data), condition))
            except ConditionFailed:
                return new
            self.written_blocks.append((new.cell, new.measure_month, data))
        return None

    def _merge_block_data(self, old: Block, new: Block) -> bytes:
        if old.data == new.data:
            return old.data
        hour_count = get_hour_count(new.month_index)
        try:
            old_decoded = decode_block(old.data, hour_count)
        except DataLoss:  # reloading the month is the way to repair a corrupt block
            return new.data
        new_decoded = decode_block(new.data, hour_count)
        values, provisional = merge_blocks(old_decoded, new_decoded)
        if new_decoded.provisional is not None and provisional is not None:
            is_discarded = new_decoded.provisional & ~provisional
            self.discarded_counts[new.cell, new.measure_month] = int(np.count_nonzero(is_discarded))
        if self.rounding is None:
            return encode_block(values, provisional)
        (values,), (step,) = self.rounding.round_blocks(values[None])
        return encode_block(values, provisional, step)
