"""A server's cached view of the catalog: the datasets, and the stored and derived measures of each."""

import asyncio
import math
from collections.abc import Sequence
from itertools import chain
from time import monotonic
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from common.concurrency import BackgroundTasks
from common.errors import NotFound
from common.store import Store
from weather_service.domain.derived import DERIVATIONS, Derivation
from weather_service.domain.measures import Measure, find_known_measure, get_canonical_name, get_current_measure
from weather_service.domain.months import Month
from weather_service.storage.catalog import (
    REVISION_TTL_SECONDS,
    Dataset,
    StoredMeasure,
    list_datasets,
    normalize_dataset_name,
)


class AvailableMeasure(Struct, frozen=True):
    """A measure that is stored, derived or both. If both, only the hours with no stored value are derived."""

    measure: Measure
    first_month: Month
    last_month: Month
    stored: tuple[StoredMeasure, ...]
    """The catalog entries of the measure itself. Hourly and cumulative sources, and aliases, have one each."""
    derivations: tuple[AvailableDerivation, ...] = ()
    has_unfinished_load: bool = False

    @property
    def derived_from(self) -> list[str]:
        """The canonical names of the other stored measures that it is computed from."""
        names = dict.fromkeys(get_current_measure(stored.measure).name for stored in self.inputs)
        return [name for name in names if name != self.measure.name]

    @property
    def inputs(self) -> tuple[StoredMeasure, ...]:
        """Every catalog entry whose blocks are read to serve the measure."""
        sources = [source for _, derivation_inputs in self.derivations for source in derivation_inputs]
        entries = chain(self.stored, *(source.inputs for source in sources))
        return tuple({entry.measure.name: entry for entry in entries}.values())


class AvailableDerivation(NamedTuple):
    derivation: Derivation
    inputs: tuple[AvailableMeasure, ...]


class DatasetView(NamedTuple):
    dataset: Dataset
    measures: dict[str, AvailableMeasure]
    dataset_names: Sequence[str]
    """The names of all datasets in the store, for NOT_FOUND messages."""

    def resolve_measures(self, names: Sequence[str]) -> list[str]:
        """Return the served names in request order, without duplicates. No `names` selects every stored measure.

        A measure that was stored under an alias but in another unit, such as `2m_temperature` in °C, keeps that name.
        """
        resolved = (name if name in self.measures else get_canonical_name(name) for name in names)
        return list(dict.fromkeys(resolved)) or self.list_stored_measures()

    def list_stored_measures(self) -> list[str]:
        return [name for name, available in self.measures.items() if available.stored]


class CatalogCache:
    """Caches the catalog for REVISION_TTL_SECONDS from the start of each read.

    A load waits that long before it returns, so any later call sees its revision.
    """

    def __init__(self, store: Store, tasks: BackgroundTasks) -> None:
        self._store = store
        self._tasks = tasks
        self._read_start_time = -math.inf
        self._views: dict[str, DatasetView] = {}
        self._read_task: asyncio.Task[dict[str, DatasetView]] | None = None

    async def get_views(self) -> dict[str, DatasetView]:
        """Return the views by dataset name, with the default dataset first."""
        task, now = self._read_task, monotonic()
        if task is None or now - self._read_start_time >= REVISION_TTL_SECONDS or (task.done() and task.exception()):
            self._read_start_time = now
            task = self._read_task = self._tasks.spawn(self._read_views())
        if not task.done():
            await asyncio.wait([task])  # callers share the task, so cancelling one caller must not cancel it
        return task.result()

    async def find_view(self, name: str) -> DatasetView:
        """Return the view of the dataset `name`, or of the default dataset if `name` is empty."""
        name = name and normalize_dataset_name(name)
        views = await self.get_views()
        if not views:
            raise NotFound("no weather is loaded yet: run `tracegrid weather load FILE`", reason="DATASET_NOT_FOUND")
        if not name:
            return next(iter(views.values()))
        view = views.get(name)
        if view is None:
            raise NotFound(
                f"no dataset is named {name!r}: the store has {', '.join(views)}",
                reason="DATASET_NOT_FOUND",
                ids=[name],
            )
        return view

    async def _read_views(self) -> dict[str, DatasetView]:
        datasets = await list_datasets(self._store, [view.dataset for view in self._views.values()])
        names = [dataset.name for dataset in datasets]
        self._views = {
            dataset.name: DatasetView(dataset, _find_available_measures(dataset), names) for dataset in datasets
        }
        return self._views


def _find_available_measures(dataset: Dataset) -> dict[str, AvailableMeasure]:
    available: dict[str, AvailableMeasure] = {}

    def add_source(source: AvailableMeasure) -> None:
        if known := available.get(source.measure.name):
            source = AvailableMeasure(
                known.measure,
                min(known.first_month, source.first_month),
                max(known.last_month, source.last_month),
                known.stored + source.stored,
                known.derivations + source.derivations,
            )
        available[source.measure.name] = source

    for stored in dataset.measures.values():
        measure = get_current_measure(stored.measure)
        add_source(AvailableMeasure(measure, stored.first_month, stored.last_month, (stored,)))
    for name, derivations in DERIVATIONS.items():
        derived_measure = find_known_measure(name)
        assert derived_measure is not None
        if name in available and available[name].measure.unit != derived_measure.unit:  # another quantity has the name
            continue
        for derivation in derivations:
            if not available.keys() >= set(derivation.inputs):
                continue
            inputs = tuple(available[input_name] for input_name in derivation.inputs)
            first_month = max(source.first_month for source in inputs)
            last_month = min(source.last_month for source in inputs)
            if first_month <= last_month:  # the inputs have a month in common
                available_derivations = (AvailableDerivation(derivation, inputs),)
                add_source(AvailableMeasure(derived_measure, first_month, last_month, (), available_derivations))
    if dataset.coverage.unfinished_load_count:
        regions = dataset.coverage.regions
        pending_names = {name for region in regions for name, hours in region.items() if hours.pending_by_load}
        for name, source in available.items():
            is_pending = any(stored.measure.name in pending_names for stored in source.inputs)
            available[name] = replace(source, has_unfinished_load=is_pending)
    return available
