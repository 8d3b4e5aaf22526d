"""The task of a worker that has its own connection to the store: it reads a tile, writes it, and returns counts."""

import asyncio
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from common.errors import Aborted
from common.retry import use_bulk_retry_policy
from common.store import open_store
from weather_service.domain.coverage import NOT_LOADED, MeasureHours, unite_hours
from weather_service.ingest import staging
from weather_service.ingest.scratch import open_scratch_directory, require_free_space
from weather_service.ingest.tiles import Tile, encode_tile
from weather_service.ingest.writer import WriteCounts, write_blocks
from weather_service.storage import catalog


@dataclass(frozen=True)
class WorkerStore:
    location: str
    scratch_parent: Path | None
    """A directory on the worker's own machine."""


@dataclass(frozen=True)
class TileWriter:
    """Is pickled for the workers. Writing a tile is idempotent, so Dask may repeat the task of a killed worker."""

    store: WorkerStore
    dataset_name: str
    dataset_created: int

    def __call__(self, tile: Tile) -> tuple[WriteCounts, MeasureHours]:
        with self._stage_if_required(tile) as tiles, use_bulk_retry_policy():
            return asyncio.run(self._write_tiles(tiles))

    @contextmanager
    def _stage_if_required(self, tile: Tile) -> Generator[Iterable[Tile]]:
        if not staging.requires_staging(tile):
            yield [tile]
            return
        with open_scratch_directory(self.store.scratch_parent) as directory:
            require_free_space(directory, staging.compute_scratch_bytes(tile), "transposing these files")
            (path := directory / "fields").touch()
            for copy_fields in staging.iter_copy_tasks(tile, path):
                copy_fields()
            yield staging.split_staged_tile(tile, path)

    async def _write_tiles(self, tiles: Iterable[Tile]) -> tuple[WriteCounts, MeasureHours]:
        counts, hours = WriteCounts(), NOT_LOADED
        async with open_store(self.store.location, catalog.SCHEMA.service) as store:
            # A worker has its own AWS settings, under which the same table name can refer to another table.
            if await catalog.read_creation_time(store, self.dataset_name) != self.dataset_created:
                raise Aborted(
                    f"a worker cannot find dataset {self.dataset_name} in {self.store.location}: either it was"
                    " dropped during this load, or the worker uses another AWS account or region"
                )
            for tile in tiles:
                blocks = await asyncio.to_thread(encode_tile, tile)
                counts += await write_blocks(store, catalog.get_block_table(self.dataset_name), blocks, tile.rounding)
                hours = unite_hours([hours, blocks.hours])
        return counts, hours
