"""Deletion of a dataset, or of a subset of its measures and months."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from common.errors import Aborted, FailedPrecondition, NotFound, TracegridError
from common.retry import retry_bulk_write, use_bulk_retry_policy
from common.store import Store
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.measures import get_canonical_name
from weather_service.domain.months import MAX_MONTH, MIN_MONTH, Month, format_month, get_first_hour
from weather_service.storage import catalog
from weather_service.storage.catalog import Dataset, StoredMeasure


@dataclass(frozen=True)
class DropFilter:
    """Selects the blocks to delete. The defaults match every block."""

    measures: Collection[str] = ()
    """Canonical names. An empty collection matches every measure."""
    first_month: Month = MIN_MONTH
    last_month: Month = MAX_MONTH

    def matches_measure(self, measure: str) -> bool:
        return not self.measures or get_canonical_name(measure) in self.measures

    def matches_block(self, measure: str, month: Month) -> bool:
        return self.first_month <= month <= self.last_month and self.matches_measure(measure)

    def remove_from_coverage(self, dataset: Dataset) -> Dataset:
        hours = IntervalSet([get_first_hour(self.first_month), get_first_hour(self.last_month + 1)])
        measures = set(filter(self.matches_measure, dataset.measures))
        return replace(dataset, coverage=dataset.coverage.remove_hours(measures, hours))

    def covers_dataset(self, dataset: Dataset) -> bool:
        return all(
            self.matches_block(name, stored.first_month) and self.matches_block(name, stored.last_month)
            for name, stored in dataset.measures.items()
        )


async def find_dataset_to_drop(store: Store, name: str, drop_filter: DropFilter) -> Dataset:
    """Return the dataset. Raise NotFound unless it has the measures of `drop_filter` and overlaps its months."""
    dataset = await catalog.read_dataset(store, catalog.normalize_dataset_name(name))
    if dataset is None:
        names = ", ".join(other.name for other in await catalog.list_datasets(store)) or "none"
        raise NotFound(f"no dataset is named {name!r}: the store has {names}", reason="DATASET_NOT_FOUND", ids=[name])
    stored_names = dict.fromkeys(map(get_canonical_name, dataset.measures))
    if unknown := [measure for measure in drop_filter.measures if measure not in stored_names]:
        raise NotFound(f"dataset {name} has no measure named {unknown[0]!r}: it stores {', '.join(stored_names)}")
    selected = [stored for measure, stored in dataset.measures.items() if drop_filter.matches_measure(measure)]
    first_month = min(stored.first_month for stored in selected)
    last_month = max(stored.last_month for stored in selected)
    if last_month < drop_filter.first_month or drop_filter.last_month < first_month:
        stored_range = f"{format_month(first_month)} to {format_month(last_month)}"
        raise NotFound(f"no month of dataset {name} is within --from and --to: the stored range is {stored_range}")
    return dataset


async def drop_data(
    store: Store, dataset: Dataset, drop_filter: DropFilter, on_progress: Callable[[int], None] = lambda _: None
) -> None:
    """Delete the data that `drop_filter` matches. Idempotent. After it returns, no server serves that data.

    `on_progress` receives the number of blocks scanned since its previous call.
    """
    if dataset.dropping or drop_filter.covers_dataset(dataset):
        dataset = await _publish_revision(store, dataset.name, lambda current: replace(current, dropping=True))
    else:
        # Coverage must never overstate the blocks, even if this drop is interrupted.
        dataset = await _update_existing(store, dataset.name, drop_filter.remove_from_coverage)
        try:
            with use_bulk_retry_policy():
                remaining = await _delete_blocks(store, dataset, drop_filter, on_progress)
        except BaseException:
            with suppress(TracegridError):  # blocks may have been deleted, so invalidate the servers' caches
                await _publish_revision(store, dataset.name, drop_filter.remove_from_coverage)
            raise
        dataset = await _publish_revision(
            store,
            dataset.name,
            lambda current: _restrict_measures(drop_filter.remove_from_coverage(current), dataset.revision, remaining),
        )
        if not dataset.dropping:
            return
    try:
        await store.drop_table(dataset.block_table)
    except FailedPrecondition:  # the request was rejected, as by deletion protection, so the table is intact
        await _publish_revision(store, dataset.name, lambda current: replace(current, dropping=False))
        raise
    await catalog.delete_entry(store, dataset)


async def _delete_blocks(
    store: Store, dataset: Dataset, drop_filter: DropFilter, on_progress: Callable[[int], None]
) -> dict[str, StoredMeasure]:
    """Scan the table and delete the matching blocks. Return the remaining measures, with their new month ranges."""
    table = dataset.block_table
    remaining_months: dict[str, set[Month]] = {}
    async for blocks in store.iter_pages(table):
        keys_to_delete = []
        for block in blocks:
            if drop_filter.matches_block(block.measure_name, block.month_index):
                keys_to_delete.append(table.get_key(block))
            else:
                remaining_months.setdefault(block.measure_name, set()).add(block.month_index)
        await retry_bulk_write(partial(store.delete_many, table, keys_to_delete))
        on_progress(len(blocks))
    return {
        name: replace(stored, first_month=min(remaining_months[name]), last_month=max(remaining_months[name]))
        for name, stored in dataset.measures.items()
        if name in remaining_months
    }


def _restrict_measures(current: Dataset, scanned_revision: int, remaining: dict[str, StoredMeasure]) -> Dataset:
    if current.revision != scanned_revision:
        # A concurrent load may have written blocks that the scan missed, so keep every reserved range.
        return current
    # An unfinished load keeps its reservation, so that it can be resumed or dropped.
    unfinished = {
        name for region in current.coverage.regions for name, hours in region.items() if hours.pending_by_load
    }
    measures = {
        name: stored if name in unfinished else remaining[name]
        for name, stored in current.measures.items()
        if name in unfinished or name in remaining
    }
    return replace(current, measures=measures) if measures else replace(current, dropping=True)


async def _publish_revision(store: Store, name: str, update: Callable[[Dataset], Dataset]) -> Dataset:
    """Update the catalog entry, then wait until the previous revision has expired on every server."""
    dataset = await _update_existing(store, name, update)
    await asyncio.sleep(catalog.REVISION_TTL_SECONDS)
    return dataset


async def _update_existing(store: Store, name: str, update: Callable[[Dataset], Dataset]) -> Dataset:
    def update_or_abort(current: Dataset | None) -> Dataset:
        if current is None:
            raise Aborted(f"dataset {name} was removed by a concurrent drop")
        return update(current)

    return await catalog.update_dataset(store, name, update_or_abort)
