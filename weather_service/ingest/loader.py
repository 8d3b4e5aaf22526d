"""Executes a plan: reserves it in the catalog, writes its tiles, and records them in the dataset's coverage."""

import asyncio
import operator
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from msgspec.structs import replace

from common.errors import Aborted, Unavailable
from common.retry import use_bulk_retry_policy
from common.store import Store
from weather_service.domain.coverage import MeasureHours
from weather_service.ingest import staging
from weather_service.ingest.coverage import CoverageRecorder
from weather_service.ingest.plan import LoadPlan
from weather_service.ingest.scratch import require_free_space
from weather_service.ingest.tile_tasks import TileWriter, WorkerStore
from weather_service.ingest.tiles import Tile, encode_tile
from weather_service.ingest.workers import WorkerPool
from weather_service.ingest.writer import WriteCounts, write_blocks
from weather_service.storage import catalog
from weather_service.storage.catalog import Dataset

type ProgressCallback = Callable[[float], None]
"""Takes the number of values processed since the previous call."""

STAGING_PROGRESS_FRACTION = 0.2  # of a staged tile's progress; encoding and writing are the rest
MIN_CHECKPOINT_INTERVAL_SECONDS = 2.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02  # a large coverage is written less often


class _WrittenTile(NamedTuple):
    planned_tile: Tile
    tile: Tile
    """`planned_tile`, or a subset of its cells if it was staged."""
    write_counts: WriteCounts
    hours: MeasureHours


async def execute_plan(
    store: Store,
    plan: LoadPlan,
    pool: WorkerPool,
    scratch_directory: Path,
    on_progress: ProgressCallback = lambda _: None,
    worker_store: WorkerStore | None = None,
    *,
    wait: bool = True,
) -> WriteCounts:
    """Store the blocks of `plan`. If `wait`, no server returns stale data after this returns.

    With `worker_store`, the workers write the blocks. Otherwise they return them to this process.
    """
    if worker_store is None or not pool.is_cluster:
        staged_tiles = filter(staging.requires_staging, plan.iter_tiles())
        scratch_bytes = max(map(staging.compute_scratch_bytes, staged_tiles), default=0)
        require_free_space(scratch_directory, scratch_bytes, "transposing these files")
    with use_bulk_retry_policy():
        if plan.old_grid is None:
            await store.create_table(plan.new_dataset.block_table)
        catalog_writer = _CatalogWriter(store, plan, CoverageRecorder(plan.groups))
        dataset = await catalog_writer.start_load()
    tile_writer = TileWriter(worker_store, dataset.name, dataset.created) if worker_store else None
    executor = _TileExecutor(store, dataset, pool, tile_writer, scratch_directory / "fields", on_progress)
    total = WriteCounts()
    try:
        async with aclosing(executor.write_tiles(plan.iter_tiles())) as written_tiles:
            async for written in written_tiles:
                total += written.write_counts
                await catalog_writer.record_tile(written)
    except BaseException:
        with suppress(Unavailable):
            await catalog_writer.publish_revision(wait=wait)
        raise
    catalog_writer.recorder.finish_load()
    with use_bulk_retry_policy():
        await catalog_writer.publish_revision(wait=wait)
    return total


@dataclass
class _CatalogWriter:
    """Records a load as unfinished, and then its progress in checkpoints, from which `--update` resumes it."""

    store: Store
    plan: LoadPlan
    recorder: CoverageRecorder
    next_checkpoint_time: float = 0

    async def start_load(self) -> Dataset:
        def reserve_load(stored: Dataset | None) -> Dataset:
            dataset = self.plan.reserve_in(stored)
            return replace(dataset, coverage=self.recorder.mark_started(dataset.coverage))

        return await self._update_dataset(reserve_load)

    async def record_tile(self, written: _WrittenTile) -> None:
        self.recorder.add_tile(written.planned_tile, written.tile.grid_cells, written.hours)
        if monotonic() >= self.next_checkpoint_time:
            with suppress(Unavailable):  # the next checkpoint includes these tiles
                await self.publish_revision(wait=False)

    async def publish_revision(self, *, wait: bool) -> None:
        """Store the progress and increase the dataset's revision, which invalidates the caches of the servers."""

        def record_progress(stored: Dataset | None) -> Dataset:
            if stored is None or stored.dropping:
                raise Aborted(f"dataset {self.plan.new_dataset.name} was dropped during this load")
            dataset = self.plan.reserve_in(stored)  # a concurrent drop of months may have narrowed the reservation
            return replace(dataset, coverage=self.recorder.mark_written(dataset.coverage))

        await self._update_dataset(record_progress)
        self.recorder.clear_finished()
        if wait:
            await asyncio.sleep(catalog.REVISION_TTL_SECONDS)

    async def _update_dataset(self, update: Callable[[Dataset | None], Dataset]) -> Dataset:
        start_time = monotonic()
        try:
            return await catalog.update_dataset(self.store, self.plan.new_dataset.name, update)
        finally:
            interval_seconds = (monotonic() - start_time) / MAX_CHECKPOINT_TIME_FRACTION
            self.next_checkpoint_time = monotonic() + max(interval_seconds, MIN_CHECKPOINT_INTERVAL_SECONDS)


@dataclass(frozen=True)
class _TileExecutor:
    store: Store
    dataset: Dataset
    pool: WorkerPool
    tile_writer: TileWriter | None
    scratch_path: Path
    on_progress: ProgressCallback

    async def write_tiles(self, planned_tiles: Iterable[Tile]) -> AsyncGenerator[_WrittenTile]:
        """Yield each tile once its blocks are stored, in order."""
        async for staged_tile, tiles in self._iter_tile_runs(planned_tiles):
            results = (
                self.pool.map_ordered(self.tile_writer, tiles) if self.tile_writer else self._encode_and_write(tiles)
            )
            async with aclosing(results):
                async for tile, (counts, hours) in results:
                    self.on_progress(tile.value_count * (1 - STAGING_PROGRESS_FRACTION if staged_tile else 1))
                    yield _WrittenTile(staged_tile or tile, tile, counts, hours)

    async def _iter_tile_runs(
        self, planned_tiles: Iterable[Tile]
    ) -> AsyncGenerator[tuple[Tile | None, Iterable[Tile]]]:
        """Yield each staged tile with its parts, and each run of other tiles with None."""
        for is_staged, tiles in groupby(planned_tiles, self._is_staged_here):
            if is_staged:
                for tile in tiles:
                    yield tile, await self._stage_tile(tile)
            else:
                yield None, tiles

    def _is_staged_here(self, tile: Tile) -> bool:
        """A cluster worker that writes stages its tile on its own disk, so the cluster needs no shared file system."""
        return staging.requires_staging(tile) and not (self.tile_writer and self.pool.is_cluster)

    async def _stage_tile(self, tile: Tile) -> Iterable[Tile]:
        await asyncio.to_thread(self.scratch_path.write_bytes, b"")
        tasks = list(staging.iter_copy_tasks(tile, self.scratch_path))
        async for _ in self.pool.map_ordered(operator.call, tasks):
            self.on_progress(tile.value_count * STAGING_PROGRESS_FRACTION / len(tasks))
        return staging.split_staged_tile(tile, self.scratch_path)

    async def _encode_and_write(
        self, tiles: Iterable[Tile]
    ) -> AsyncGenerator[tuple[Tile, tuple[WriteCounts, MeasureHours]]]:
        async with aclosing(self.pool.map_ordered(encode_tile, tiles, lambda tile: tile.value_count)) as results:
            async for tile, blocks in results:
                counts = await write_blocks(self.store, self.dataset.block_table, blocks, tile.rounding)
                yield tile, (counts, blocks.hours)
