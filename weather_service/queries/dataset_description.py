"""A dataset's coverage, as a protobuf message and as text for error messages."""

from functools import reduce
from operator import and_

from google.protobuf.timestamp_pb2 import Timestamp

from tracegrid.weather.v1 import weather_pb2 as pb
from weather_service.domain.coverage import MeasureHours, Region, compute_extent, unite_hours
from weather_service.domain.grid import EPSILON, Extent, Grid, to_signed_longitude
from weather_service.domain.months import format_month
from weather_service.queries.catalog_cache import AvailableMeasure, DatasetView
from weather_service.storage.catalog import Dataset

MAX_GAPS_PER_DATASET = 20_000  # 0.4 MB. Years of 3-hourly data have more gaps than a response can contain.


def build_dataset_message(view: DatasetView) -> pb.Dataset:
    """The extent and the hours are those that are loaded, without what an unfinished load has yet to write."""
    dataset, grid, loaded_cells = view.dataset, view.dataset.grid, view.dataset.coverage.loaded_cells
    max_gap_count = MAX_GAPS_PER_DATASET // len(view.measures)
    return pb.Dataset(
        name=dataset.name,
        grid=pb.Grid(latitude_step=dataset.grid.latitude_step, longitude_step=dataset.grid.longitude_step),
        extent=_build_extent_message(compute_extent(grid, loaded_cells), grid) if loaded_cells else None,
        measures=[_build_measure_message(dataset, available, max_gap_count) for available in view.measures.values()],
        first_month=format_month(dataset.first_month),
        last_month=format_month(dataset.last_month),
        unfinished_load_count=dataset.coverage.unfinished_load_count,
    )


def format_coverage(view: DatasetView) -> str:
    dataset, extent = view.dataset, _build_extent_message(view.dataset.extent, view.dataset.grid)
    other_names = [name for name in view.dataset_names if name != dataset.name]
    return (
        f"Dataset {dataset.name} covers latitude {extent.south:.7g} to {extent.north:.7g}, "
        f"longitude {extent.west:.7g} to {extent.east:.7g}, "
        f"{format_month(dataset.first_month)} to {format_month(dataset.last_month)}, "
        f"with the measures {', '.join(view.measures)}"
        + (". That includes unfinished loads" if dataset.coverage.unfinished_load_count else "")
        + (f". Other datasets: {', '.join(other_names)}" if other_names else "")
    )


def _build_extent_message(extent: Extent, grid: Grid) -> pb.Extent:
    west, east = to_signed_longitude(extent.west), to_signed_longitude(extent.east)
    if extent.longitude_span + grid.longitude_step >= 360 - EPSILON:
        west, east = -180, 180
    return pb.Extent(north=extent.north, west=west, south=extent.south, east=east)


def _build_measure_message(dataset: Dataset, available: AvailableMeasure, max_gap_count: int) -> pb.Measure:
    measure, hours = (
        available.measure,
        unite_hours(_find_region_hours(region, available) for region in dataset.coverage.regions),
    )
    gaps = hours.loaded.gaps.boundaries.reshape(-1, 2)
    return pb.Measure(
        name=measure.name,
        unit=measure.unit,
        description=measure.description,
        aliases=measure.aliases,
        derived_from=() if available.stored else available.derived_from,
        first_month=format_month(available.first_month),
        last_month=format_month(available.last_month),
        first_time=_to_timestamp(hours.loaded.first) if hours.loaded else None,
        last_time=_to_timestamp(hours.loaded.last) if hours.loaded else None,
        last_final_time=_to_timestamp(hours.final.last) if hours.final else None,
        gaps=[
            pb.Gap(first_time=_to_timestamp(start), last_time=_to_timestamp(stop - 1))
            for start, stop in gaps[:max_gap_count].tolist()
        ],
        gap_count=len(gaps),
    )


def _find_region_hours(region: Region, available: AvailableMeasure) -> MeasureHours:
    """Return the hours at which `region` has the measure itself, or all the inputs of one of its derivations."""
    parts = [region[stored.measure.name] for stored in available.stored if stored.measure.name in region]
    for _, sources in available.derivations:
        inputs = [_find_region_hours(region, source) for source in sources]
        loaded, final = [hours.loaded for hours in inputs], [hours.final for hours in inputs]
        parts.append(MeasureHours(loaded=reduce(and_, loaded), final=reduce(and_, final)))
    return unite_hours(parts)


def _to_timestamp(hour: int) -> Timestamp:
    return Timestamp(seconds=hour * 3600)
