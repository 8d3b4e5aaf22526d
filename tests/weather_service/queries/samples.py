"""Small synthetic datasets, and an in-process server to query them."""

import contextlib

import numpy as np

from tests.support.servers import serve_in_process
from tracegrid import AsyncWeatherClient, Endpoint
from weather_service.ingest.arrays import load_arrays
from weather_service.servicer import SERVICE

LATITUDES, LONGITUDES = [42.0, 41.9, 41.8], [20.7, 20.8, 20.9]
CENTRE = 41.9, 20.8


def make_noise(hour_count, mean=283, standard_deviation=5, *, shape=(3, 3), seed=0):
    return np.random.default_rng(seed).normal(mean, standard_deviation, (hour_count, *shape)).astype(np.float32)


def tile_series(series):
    """Return an array in which every cell of the 3 x 3 grid has the hourly values `series`."""
    return np.tile(np.asarray(series, np.float32)[:, None, None], (1, 3, 3))


async def load_measures(store, first_hour, measures, latitudes=LATITUDES, longitudes=LONGITUDES, **options):
    await load_arrays(store, latitudes, longitudes, first_hour, measures, **{"wait": False} | options)


@contextlib.asynccontextmanager
async def open_client(store, **settings):
    """Serve `store` in this process, and yield a client that does not retry."""
    async with serve_in_process(SERVICE, store, **settings) as address:  # noqa: SIM117
        async with AsyncWeatherClient(Endpoint(address, retry=False)) as client:
            yield client
