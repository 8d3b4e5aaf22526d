"""Writes series as Parquet, with the columns of the CSV format. Values are named as in the client's frames."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetWriter

from tracegrid.client.weather import Series
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.output import (
    LOCATION_HEADERS,
    SeriesBuffer,
    get_column_key,
    get_json_misses,
    get_location,
    get_site_fields,
    merge_provisional_flags,
)

MIN_ROWS_PER_GROUP = 250_000


def write_parquet(arguments: QueryArguments, results: SeriesBuffer, path: Path) -> None:
    schema = _build_schema(arguments, results)
    with path.open("wb") as file, ParquetWriter(file, schema, compression="zstd") as writer:
        batches, row_count = [], 0
        for _, _, cell_series in results.group_by_cell():
            batches.append(pa.record_batch(list(_iterate_columns(arguments, results, cell_series)), schema))
            if (row_count := row_count + len(batches[-1])) >= MIN_ROWS_PER_GROUP:
                writer.write_table(pa.Table.from_batches(batches))
                batches, row_count = [], 0
        if batches:
            writer.write_table(pa.Table.from_batches(batches))


def _build_schema(arguments: QueryArguments, results: SeriesBuffer) -> pa.Schema:
    has_multiple_statistics = len(arguments.options["statistics"]) > 1
    units = {
        f"{measure}_{statistic}" if has_multiple_statistics else measure: unit
        for measure, statistic, unit in results.column_keys
    }
    zone, *other_zones = results.times_by_zone
    count_names = [*(f"{name}_hours" for name in units), "expected_hours"] if arguments.has_hour_counts else []
    fields = [
        *((name, pa.float64()) for name in LOCATION_HEADERS),
        ("time", pa.timestamp("ms", "UTC" if other_zones else zone)),
        *(pa.field(name, pa.float32(), metadata={"units": unit}) for name, unit in units.items()),
        ("provisional", pa.bool_()),
        *((name, pa.int32()) for name in count_names),
        *((name, pa.string()) for name in get_site_fields(arguments, 0, "")),
    ]
    attributes = {
        "units": units,
        "misses": get_json_misses(arguments, results.report.misses),
        "incomplete_periods": list(results.report.messages_by_reason.values()),
    }
    return pa.schema(fields, {"PANDAS_ATTRS": json.dumps(attributes)})  # `pandas.read_parquet` restores this as `attrs`


def _iterate_columns(
    arguments: QueryArguments, results: SeriesBuffer, cell_series: Sequence[Series]
) -> Iterator[object]:
    first = cell_series[0]
    row_count, series_by_key = len(first.times), {get_column_key(series): series for series in cell_series}
    selected = list(map(series_by_key.get, results.column_keys))
    yield from (pa.repeat(value, row_count) for value in get_location(arguments, first))
    yield first.times.astype("M8[ms]").view(np.int64)
    for series in selected:
        yield pa.array(series.values, from_pandas=True) if series else pa.nulls(row_count, pa.float32())
    yield merge_provisional_flags(cell_series)
    if arguments.has_hour_counts:
        yield from (series.hours if series else pa.repeat(0, row_count) for series in selected)
        yield first.expected_hours
    for text in get_site_fields(arguments, first.point_index, first.time_zone).values():
        yield pa.repeat(text, row_count)
