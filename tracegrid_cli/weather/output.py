"""Writes series as a table, CSV or JSON."""

import csv
import io
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, Self, TextIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from tracegrid.client.weather import Cell, Miss, MissingHours, Normal, Series
from tracegrid_cli.components.formats.escaping import escape_for_csv
from tracegrid_cli.terminal import escape_control_characters
from tracegrid_cli.weather.arguments import QueryArguments, format_coordinates
from tracegrid_cli.weather.labels import format_time_labels
from tracegrid_cli.weather.missing_data import MissingDataReport, format_hour_count, format_reason

MAX_IN_MEMORY_BYTES = 32 * 1024 * 1024
LOCATION_HEADERS = "latitude", "longitude", "cell_latitude", "cell_longitude", "distance_km"

type ColumnKey = tuple[str, str, str]
get_column_key = attrgetter("measure", "statistic", "unit")


class SeriesBuffer:
    """Buffers every series of a response, on disk above MAX_IN_MEMORY_BYTES.

    The columns are then known before the first row is written, and a failed RPC produces no partial output.
    """

    def __init__(self, arguments: QueryArguments) -> None:
        self.report = MissingDataReport(arguments)
        self.column_keys: dict[ColumnKey, None] = {}  # an ordered set
        self.times_by_zone: dict[str, NDArray[np.datetime64]] = {}
        self._interval, self._series_count = arguments.interval, 0
        self._cached_labels: tuple[str, list[str]] = "", []
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES)  # noqa: SIM115

    def add_series(self, stream: Iterable[Series]) -> None:
        for series in stream:
            self.column_keys[get_column_key(series)] = None
            self.times_by_zone[series.time_zone] = series.times
            self.report.add_series(series)
            self._series_count += 1
            pickle.dump(series, self._file)

    def format_times(self, time_zone: str) -> list[str]:
        if self._cached_labels[0] != time_zone:
            self._cached_labels = (
                time_zone,
                format_time_labels(self.times_by_zone[time_zone], self._interval, time_zone),
            )
        return self._cached_labels[1]

    def __iter__(self) -> Iterator[Series]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._series_count))

    def group_by_cell(self) -> Iterator[tuple[int, Cell, list[Series]]]:
        """Yield (point index, cell, series). A coastal point can use one cell for land and one for sea measures."""
        for point_index, point_series in groupby(self, attrgetter("point_index")):
            series_by_cell: dict[Cell, list[Series]] = {}
            for series in point_series:
                series_by_cell.setdefault(series.cell, []).append(series)
            yield from ((point_index, cell, cell_series) for cell, cell_series in series_by_cell.items())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


def write_table(arguments: QueryArguments, results: SeriesBuffer, file: TextIO) -> None:
    for index, (_, _, cell_series) in enumerate(results.group_by_cell()):
        row_range, time_zone = _get_row_range(arguments, cell_series), cell_series[0].time_zone
        time_labels = [label.replace("T", " ") for label in results.format_times(time_zone)[row_range]]
        columns = [[f"{arguments.interval} ({time_zone})", *time_labels]]
        for series in cell_series:
            header = format_header(arguments, get_column_key(series))
            columns += format_value_columns(header, series.select_periods(row_range))
        if (provisional := merge_provisional_flags(cell_series)[row_range]).any():
            columns.append(["", *np.where(provisional, "provisional", "").tolist()])
        write_columns(("\n" if index else "") + format_title(arguments, cell_series[0]), columns, file)


def write_csv(arguments: QueryArguments, results: SeriesBuffer, file: TextIO) -> None:
    headers = [
        *LOCATION_HEADERS,
        "time",
        *(format_header(arguments, key) for key in results.column_keys),
        "provisional",
    ]
    if arguments.has_hour_counts:
        headers += [
            *(format_header(arguments, (*key[:2], "")) + " hours" for key in results.column_keys),
            "expected_hours",
        ]
    file.write(format_csv_row([*headers, *get_site_fields(arguments, 0, "")]) + "\n")
    for point_index, _, cell_series in results.group_by_cell():
        first = cell_series[0]
        location = ",".join(map(str, get_location(arguments, first)))
        series_by_key = {get_column_key(series): series for series in cell_series}
        selected = list(map(series_by_key.get, results.column_keys))
        columns: list[Iterable[str]] = [repeat(location), results.format_times(first.time_zone)]
        columns += (format_exact_values(series.values, "") if series else repeat("") for series in selected)
        columns.append(["true" if flag else "false" for flag in merge_provisional_flags(cell_series).tolist()])
        if arguments.has_hour_counts:
            columns += (map(str, series.hours.tolist()) if series else repeat("0") for series in selected)
            columns.append(map(str, first.expected_hours.tolist()))
        site_fields = get_site_fields(arguments, point_index, first.time_zone).values()
        row_end = format_csv_row(["", *site_fields]) + "\n" if site_fields else "\n"
        file.write(row_end.join(map(",".join, zip(*columns, strict=False))) + row_end)


def write_json(arguments: QueryArguments, results: SeriesBuffer, file: TextIO) -> None:
    """With the time zone `auto`, each series has its own `times`."""
    has_shared_times = arguments.time_zone != "auto"
    header: dict[str, Any] = {"time_zone": arguments.time_zone, "interval": arguments.interval}
    if has_shared_times:
        header["times"] = results.format_times(arguments.time_zone)
    file.write(encode_json(header).removesuffix("}") + ',"series":[')
    for index, series in enumerate(results):
        fields = get_json_fields(arguments, series) | {
            "values": to_json_array(series.values),
            "hours": series.hours.tolist(),
            "provisional": series.provisional.tolist(),
        }
        if series.missing_hours:
            fields["expected_hours"] = series.expected_hours.tolist()
        if series.cell_count:
            fields["cell_count"] = series.cell_count
        if not has_shared_times:
            fields["times"] = results.format_times(series.time_zone)
        file.write((",\n" if index else "\n") + encode_json(fields))
    file.write(f'\n],"misses":{encode_json(get_json_misses(arguments, results.report.misses))}}}\n')


def write_columns(title: str, columns: Sequence[Sequence[str]], file: TextIO) -> None:
    widths = [max(map(len, column)) for column in columns]
    row_template = "  ".join([f"{{:<{widths[0]}}}", *(f"{{:>{width}}}" for width in widths[1:])])
    file.write(title + "\n")
    file.writelines(row.rstrip() + "\n" for row in map(row_template.format, *columns, strict=True))


def format_value_columns(header: str, series: Series) -> list[list[str]]:
    """Return a table's column of values, followed by a column of hour counts if any period is partial."""
    columns = [[header, *format_rounded_values(series.values)]]
    if (is_partial := series.find_partial_periods()).any():
        counts = [f"({format_hour_count(series, index)})" if flag else "" for index, flag in enumerate(is_partial)]
        columns.append(["", *counts])
    return columns


def format_csv_row(fields: Iterable[str]) -> str:
    buffer = io.StringIO()
    csv.writer(buffer).writerow(field and escape_for_csv(field) for field in fields)
    return buffer.getvalue().removesuffix("\r\n")


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def to_json_array(values: NDArray[np.float32]) -> msgspec.Raw:
    return msgspec.Raw(f"[{','.join(format_exact_values(values, 'null'))}]".encode())


def get_location(arguments: QueryArguments, result: Series | Normal) -> tuple[float, ...]:
    """Return the values of LOCATION_HEADERS. The point of an area is its centre."""
    latitude, longitude, distance_km = result.cell
    point = arguments.points[result.point_index] if arguments.points else (latitude, longitude)
    return *point, latitude, longitude, round(distance_km, 3)


def get_site_fields(arguments: QueryArguments, point_index: int, time_zone: str) -> dict[str, str]:
    """Return `site` if the points have names, and `time_zone` if it depends on the point."""
    fields = {"site": arguments.site_names[point_index]} if arguments.site_names else {}
    return fields | ({"time_zone": time_zone} if arguments.time_zone == "auto" else {})


def get_json_fields(arguments: QueryArguments, result: Series | Normal) -> dict[str, Any]:
    """Return the fields that a series and a normal have in common."""
    fields = _get_point_fields(arguments, result.point_index) | {
        "cell": {"latitude": result.cell.latitude, "longitude": result.cell.longitude},
        "distance_km": round(result.cell.distance_km, 3),
        "measure": result.measure,
        "statistic": result.statistic,
        "unit": result.unit,
    }
    fields |= get_site_fields(arguments, result.point_index, result.time_zone)
    return fields | ({"missing_hours": _to_json_object(result.missing_hours)} if result.missing_hours else {})


def get_json_misses(arguments: QueryArguments, misses: Iterable[Miss]) -> list[dict[str, Any]]:
    return [
        _get_point_fields(arguments, miss.point_index) | {"measure": miss.measure, "reason": miss.reason}
        for miss in misses
    ]


def format_title(arguments: QueryArguments, result: Series | Normal) -> str:
    return f"{arguments.format_point(result.point_index)}: {format_source(result)}"


def format_source(result: Series | Normal) -> str:
    if isinstance(result, Series) and result.cell_count:
        return f"the mean of {result.cell_count:,} of its cells"
    cell = result.cell
    return f"the cell at {format_coordinates(cell.latitude, cell.longitude)}, {cell.distance_km:.1f} km away"


def _get_point_fields(arguments: QueryArguments, point_index: int) -> dict[str, Any]:
    if not arguments.points:
        bounds = dict(zip(("north", "west", "south", "east"), arguments.options["area"], strict=True))
        return {"point_index": point_index, "area": bounds}
    latitude, longitude = arguments.points[point_index]
    site = {"site": arguments.site_names[point_index]} if arguments.site_names else {}
    return {"point_index": point_index, "latitude": latitude, "longitude": longitude} | site


def _to_json_object(missing_hours: MissingHours) -> dict[str, Any]:
    gaps = [{"first_time": f"{first}Z", "last_time": f"{last}Z"} for first, last in missing_hours.gaps]
    return {"hour_count": missing_hours.hour_count, "gaps": gaps, "reason": format_reason(missing_hours)}


def _get_row_range(arguments: QueryArguments, cell_series: Sequence[Series]) -> slice:
    """Return the rows to print: without leading empty rows if --from is omitted, or trailing ones if --to is.

    An omitted bound defaults to that of the dataset, which may be years outside the data of this cell.
    """
    nonempty_indexes = np.flatnonzero(np.logical_or.reduce([series.hours > 0 for series in cell_series]))
    return slice(None if arguments.start else nonempty_indexes[0], None if arguments.end else nonempty_indexes[-1] + 1)


def format_header(arguments: QueryArguments, column_key: ColumnKey) -> str:
    measure, statistic, unit = column_key
    name = f"{measure} {arguments.format_statistic(statistic)}" if arguments.labels_include_statistic else measure
    return escape_control_characters(f"{name} ({unit})" if unit else name)


def merge_provisional_flags(cell_series: Sequence[Series]) -> NDArray[np.bool]:
    return np.logical_or.reduce([series.provisional for series in cell_series])


def format_exact_values(values: NDArray[np.float32], missing_text: str) -> list[str]:
    """Format each float32 with the fewest digits that round-trip."""
    # Formatting is slow and values repeat, so each distinct bit pattern is formatted once.
    unique_bits, inverse_indexes = np.unique(values.view(np.uint32), return_inverse=True)
    unique_values = unique_bits.view(np.float32)
    unique_texts = np.where(np.isfinite(unique_values), unique_values.astype(str), missing_text).astype(object)
    texts: list[str] = unique_texts[inverse_indexes].tolist()
    return texts


def format_rounded_values(values: NDArray[np.float32]) -> list[str]:
    """Format `values` with 2 to 8 decimals, to show three significant digits of the largest; with none from 10,000."""
    max_magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    decimals = int(np.clip(2 - np.floor(np.log10(max_magnitude or 1)), 0 if max_magnitude >= 10_000 else 2, 8))
    return ["-" if value != value else f"{value:z.{decimals}f}" for value in values.tolist()]
