"""Reads of one measure's blocks for batches of cells, with bounded prefetching. Points and areas both use them."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Coroutine, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

from common.concurrency import gather_or_cancel
from common.errors import NotFound
from common.store import MissingTable, Store
from weather_service.domain import limits
from weather_service.domain.derived import DERIVATIONS
from weather_service.domain.months import MAX_HOURS_PER_MONTH, Month, format_month, get_first_hour, get_month_of_hour
from weather_service.queries.catalog_cache import AvailableMeasure, DatasetView
from weather_service.queries.decoding import CellBlocks
from weather_service.queries.specs import OutputSpec
from weather_service.storage.blocks import batch_get_blocks, has_any_block, query_blocks
from weather_service.storage.catalog import Dataset, StoredMeasure

MAX_BLOCKS_PER_BATCH = 500  # about 3 ms of decoding, during which other calls wait
MAX_QUERIED_CELLS_PER_BATCH = limits.MAX_CONCURRENT_LOOKUPS // 2

type MissReason = str


class BatchLimits(NamedTuple):
    cell_count: int
    concurrency: int


class MeasureReader:
    """Reads the blocks that `spec` requires.

    Up to `max_batch_get_months` months are read with batch gets. A longer range takes a query for each cell.
    """

    def __init__(
        self, store: Store, dataset: Dataset, available: AvailableMeasure, spec: OutputSpec, max_batch_get_months: int
    ) -> None:
        self._store, self._dataset, self._available = store, dataset, available
        self._max_batch_get_months = max_batch_get_months
        self.valid_times = spec.get_valid_times(available)
        self._months_by_name = {stored.measure.name: self._get_months_to_read(stored) for stored in available.inputs}
        self.stored_names = self._months_by_name.keys()

    @property
    def has_months(self) -> bool:
        return any(self._months_by_name.values())

    def get_batch_limits(self) -> BatchLimits:
        """Bound a call's memory use, and its number of concurrent queries."""
        month_counts = list(map(len, self._months_by_name.values()))
        # A month without a block is still decoded, as NaN.
        blocks_per_cell = max(sum(month_counts), len(self.valid_times) // MAX_HOURS_PER_MONTH, 1)
        cell_count, max_prefetched_cells = (
            MAX_BLOCKS_PER_BATCH // blocks_per_cell,
            limits.MAX_PREFETCHED_BLOCKS // blocks_per_cell,
        )
        if max(month_counts) > self._max_batch_get_months:
            cell_count = min(cell_count, MAX_QUERIED_CELLS_PER_BATCH)
            max_prefetched_cells = min(max_prefetched_cells, limits.MAX_CONCURRENT_LOOKUPS)
        cell_count = max(cell_count, 1)
        return BatchLimits(cell_count, max(max_prefetched_cells // cell_count, 2))

    async def read_cells(
        self, cell_keys: Sequence[str], centres: Sequence[tuple[float, float]], is_covered: Sequence[bool] = ()
    ) -> CellBlocks:
        """If `is_covered` is given, a cell for which it is false is not read, and has no blocks."""
        read_input = self._read_input if all(is_covered) else partial(self._read_covered_cells, is_covered)
        try:
            blocks = await gather_or_cancel([read_input(cell_keys, name) for name in self._months_by_name])
        except MissingTable as error:
            raise self._make_dropped_error() from error
        return CellBlocks(self._available, cell_keys, centres, dict(zip(self._months_by_name, blocks, strict=True)))

    async def has_data(self, cell_key: str) -> bool:
        """Return whether the cell has a block of any input measure, in any month."""
        try:
            return any(
                await gather_or_cancel(
                    has_any_block(self._store, self._dataset, cell_key, name) for name in self._months_by_name
                )
            )
        except MissingTable as error:
            raise self._make_dropped_error() from error

    async def _read_input(self, cell_keys: Sequence[str], name: str) -> Sequence[Mapping[Month, bytes]]:
        months = self._months_by_name[name]
        use_batch_gets = len(cell_keys) > 1 and len(months) <= self._max_batch_get_months
        read_blocks = batch_get_blocks if use_batch_gets else query_blocks
        return await read_blocks(self._store, self._dataset, cell_keys, name, months)

    async def _read_covered_cells(
        self, is_covered: Sequence[bool], cell_keys: Sequence[str], name: str
    ) -> Sequence[Mapping[Month, bytes]]:
        blocks = iter(await self._read_input(list(compress(cell_keys, is_covered)), name))
        return [next(blocks) if was_read else {} for was_read in is_covered]

    def _get_months_to_read(self, stored: StoredMeasure) -> range:
        # De-accumulating an hour also requires the value of the preceding hour.
        first_hour = self.valid_times.start - 1 if stored.cumulative else self.valid_times.start
        first_month = get_month_of_hour(max(first_hour, get_first_hour(stored.first_month)))
        return range(first_month, min(get_month_of_hour(self.valid_times.stop - 1), stored.last_month) + 1)

    def _make_dropped_error(self) -> NotFound:
        name = self._dataset.name
        message = f"dataset {name} has been dropped, or its table does not exist"
        return NotFound(message, reason="DATASET_NOT_FOUND", ids=[name])


def format_unavailable_reason(view: DatasetView, measure: str, spec: OutputSpec) -> MissReason:
    """Explain that the dataset lacks `measure`, or has none of the months of `spec`."""
    if available := view.measures.get(measure):
        stored_range = f"{format_month(available.first_month)} to {format_month(available.last_month)}"
        return f"{measure} is available from {stored_range}, but the request is for {spec}"
    alternatives = ", or ".join(" and ".join(derivation.inputs) for derivation in DERIVATIONS.get(measure, ()))
    hint = alternatives and f", and deriving it requires {alternatives}"
    return f"dataset {view.dataset.name} has no measure named {measure!r}{hint}"


async def prefetch_results[T](coroutines: Iterator[Coroutine[Any, Any, T]], max_concurrency: int) -> AsyncGenerator[T]:
    """Run up to `max_concurrency` of `coroutines` concurrently, and yield their results in order.

    Tasks start eagerly, so a cache hit completes without an event loop iteration.
    """
    loop = asyncio.get_running_loop()
    tasks: deque[asyncio.Task[T]] = deque()
    try:
        while True:
            for coroutine in islice(coroutines, max_concurrency - len(tasks)):
                tasks.append(asyncio.Task(coroutine, loop=loop, eager_start=True))
            if not tasks:
                return
            yield await tasks.popleft()
    finally:
        for task in tasks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # prevents asyncio's "exception was never retrieved" log
