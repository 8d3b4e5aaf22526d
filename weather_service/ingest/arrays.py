"""Loads in-memory arrays through the same code path as files."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from common.errors import InvalidArgument
from common.store import Store
from weather_service.ingest.costs import Cost
from weather_service.ingest.loader import execute_plan
from weather_service.ingest.measure_mapping import resolve_measure
from weather_service.ingest.plan import DEFAULT_DATASET, LoadOptions, plan_load
from weather_service.ingest.scratch import open_scratch_directory
from weather_service.ingest.variables import ArrayReader, Variable
from weather_service.ingest.workers import open_local_pool
from weather_service.storage.catalog import normalize_dataset_name, read_dataset


async def load_arrays(
    store: Store,
    latitudes: ArrayLike,
    longitudes: ArrayLike,
    first_hour: str,
    measures: Mapping[str, ArrayLike],
    *,
    dataset: str = DEFAULT_DATASET,
    provisional: ArrayLike = False,
    cumulative: bool = False,
    compact: bool | None = None,
    wait: bool = True,
) -> Cost:
    """Load (hour, latitude, longitude) arrays in native units that start at `first_hour` UTC, such as `2019-12-01T00`.

    `provisional` is one flag, or one per hour. If `wait` is false, a running server may return stale data for up to
    REVISION_TTL_SECONDS after this returns.
    """
    latitudes, longitudes = (np.array(axis, np.float64, ndmin=1) for axis in (latitudes, longitudes))
    variables = []
    for name, array in measures.items():
        values = np.asarray(array, np.float32)
        if values.shape[1:] != (len(latitudes), len(longitudes)):
            raise InvalidArgument(f"{name} has shape {values.shape}, not (hours, {len(latitudes)}, {len(longitudes)})")
        hours = np.datetime64(first_hour, "h").astype(np.int64) + np.arange(len(values))
        flags = np.broadcast_to(np.asarray(provisional, np.bool_), hours.shape)
        measure, reader = resolve_measure(name), ArrayReader(values)
        variables.append(
            Variable("the array", measure, latitudes, longitudes, hours, flags, reader, cumulative, is_trusted=True)
        )
    stored = await read_dataset(store, normalize_dataset_name(dataset))
    plan = plan_load(variables, stored, LoadOptions(dataset, compact))
    with open_local_pool(plan.value_count, worker_count=1) as pool, open_scratch_directory() as scratch_directory:
        return (await execute_plan(store, plan, pool, scratch_directory, wait=wait)).cost
