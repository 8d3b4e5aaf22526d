"""Loads files into a store, and reads back its contents."""

from dataclasses import dataclass

import numpy as np
import pytest

from common.errors import TracegridError
from common.store import Store
from tests.weather_service.ingest.layouts import FIRST_DAY, POINT
from tests.weather_service.queries.samples import open_client
from tests.weather_service.queries.stub_calls import get_series
from weather_service.domain.months import get_hour_count, parse_month
from weather_service.ingest.job import LoadJob, run_load
from weather_service.ingest.plan import LoadOptions
from weather_service.storage import catalog, codec


@dataclass
class LoaderHarness:
    store: Store
    location: str

    async def load_files(self, *files, measures=(), worker_count=None, scheduler=None, **options):
        paths = list(map(str, files))
        return await run_load(LoadJob(paths, self.location, LoadOptions(**options), measures, worker_count, scheduler))

    async def assert_load_rejected(self, error_pattern, *files, **options):
        """Assert that the load raises an error that matches `error_pattern`, and does not change the store."""
        before = await self.dump_store()
        with pytest.raises(TracegridError, match=error_pattern):
            await self.load_files(*files, **options)
        assert await self.dump_store() == before

    async def query_day(self, measure, **options):
        """Return the series that a server gives for FIRST_DAY at POINT, by default as one metric value."""
        defaults = {"start_date": FIRST_DAY, "end_date": FIRST_DAY, "interval": "day", "units": "metric"}
        async with open_client(self.store) as client:
            [series] = await get_series(client, measure, points=[POINT], **defaults | options)
        return series

    async def dump_store(self):
        return [(dataset, await self.read_blocks(dataset.name)) for dataset in await catalog.list_datasets(self.store)]

    async def read_dataset(self, name="era5"):
        return await catalog.read_dataset(self.store, name)

    async def read_blocks(self, dataset="era5"):
        pages = self.store.iter_pages(catalog.get_block_table(dataset))
        return {(block.cell, block.measure_month): block.data async for page in pages for block in page}

    async def read_cell_keys(self, dataset="era5"):
        return {cell_key for cell_key, _ in await self.read_blocks(dataset)}

    async def read_month(self, cell_key, measure_month, dataset="era5"):
        block = await self.store.get(catalog.get_block_table(dataset), (cell_key, measure_month))
        return block and codec.decode_block(block.data, get_hour_count(parse_month(measure_month[-7:])))

    async def read_array(self, latitudes, longitudes, measure_month, dataset="era5"):
        """Return an (hour, latitude, longitude) array, with NaN where no block is stored."""
        grid, blocks = (await self.read_dataset(dataset)).grid, await self.read_blocks(dataset)
        hour_count = get_hour_count(parse_month(measure_month[-7:]))
        values = np.full((hour_count, len(latitudes), len(longitudes)), np.nan, "f4")
        for row, column in np.ndindex(values.shape[1:]):
            cell_key = grid.format_key(grid.find_nearest_cell(float(latitudes[row]), float(longitudes[column])))
            if data := blocks.get((cell_key, measure_month)):
                values[:, row, column] = codec.decode_block(data, hour_count).values
        return values
