"""Writes normals, and the year that they are compared with, as a table, CSV or JSON."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray

from tracegrid.client.weather import Miss, Normal, Series
from tracegrid.client.weather.results import NORMAL_ARRAY_NAMES
from tracegrid_cli.weather import output
from tracegrid_cli.weather.arguments import QueryArguments
from tracegrid_cli.weather.labels import format_time_labels

_get_result_key = attrgetter("point_index", "measure", "statistic")


class Comparison(NamedTuple):
    """A normal, and the series of `year` if one was requested. The series' arrays are parallel to `normal.periods`."""

    normal: Normal
    year: int | None
    series: Series | None

    def get_value_columns(self) -> dict[str, NDArray[np.float32]]:
        columns = {name: getattr(self.normal, name) for name in NORMAL_ARRAY_NAMES}
        if self.series is None:
            return columns
        anomalies = self.series.values - self.normal.mean
        if self.normal.unit == "degrees":
            anomalies = (anomalies + 180) % 360 - 180
        return columns | {"value": self.series.values, "anomaly": anomalies}

    def get_count_columns(self) -> dict[str, NDArray[np.uint32]]:
        columns = {"year_count": self.normal.year_counts}
        return columns | (
            {"hours": self.series.hours, "expected_hours": self.series.expected_hours} if self.series else {}
        )


def compare_with_year(
    arguments: QueryArguments, normals: Iterable[Normal], year: int | None, year_series: Iterable[Series]
) -> list[Comparison]:
    series_by_key = {_get_result_key(series): series for series in year_series}
    return [
        Comparison(
            normal, year, _align_series(arguments, normal, series_by_key.get(_get_result_key(normal))) if year else None
        )
        for normal in normals
    ]


def format_reference_period(arguments: QueryArguments) -> str:
    return f"{arguments.start:%Y} to {arguments.end:%Y}"


def write_table(arguments: QueryArguments, comparisons: Sequence[Comparison], file: TextIO) -> None:
    for index, comparison in enumerate(comparisons):
        normal, values = comparison.normal, comparison.get_value_columns()
        columns = [[f"{arguments.interval} ({normal.time_zone})", *normal.periods]]
        columns += ([name, *output.format_rounded_values(values[name])] for name in NORMAL_ARRAY_NAMES)
        columns.append(["years", *map(str, normal.year_counts)])
        if comparison.series:
            columns += output.format_value_columns(str(comparison.year), comparison.series)
            columns.append(["anomaly", *output.format_rounded_values(values["anomaly"])])
        header = output.format_header(arguments, output.get_column_key(normal))
        title = f"{header}, {format_reference_period(arguments)}, at {output.format_title(arguments, normal)}"
        output.write_columns(("\n" if index else "") + title, columns, file)


def write_csv(arguments: QueryArguments, comparisons: Sequence[Comparison], file: TextIO) -> None:
    for index, comparison in enumerate(comparisons):
        normal = comparison.normal
        texts = {"measure": normal.measure, "statistic": normal.statistic, "unit": normal.unit}
        texts |= output.get_site_fields(arguments, normal.point_index, normal.time_zone)
        columns = {"period": normal.periods}
        columns |= {
            name: output.format_exact_values(array, "") for name, array in comparison.get_value_columns().items()
        }
        columns |= {name: list(map(str, array.tolist())) for name, array in comparison.get_count_columns().items()}
        if not index:
            file.write(",".join([*output.LOCATION_HEADERS, *texts, *columns]) + "\n")
        prefix = ",".join([*map(str, output.get_location(arguments, normal)), output.format_csv_row(texts.values())])
        file.writelines(f"{prefix},{','.join(row)}\n" for row in zip(*columns.values(), strict=True))


def write_json(
    arguments: QueryArguments, comparisons: Sequence[Comparison], misses: Iterable[Miss], file: TextIO
) -> None:
    first = comparisons[0]
    document: dict[str, Any] = {
        "time_zone": arguments.time_zone,
        "interval": arguments.interval,
        "first_year": arguments.start and arguments.start.year,
        "last_year": arguments.end and arguments.end.year,
        "year": first.year,
        "periods": first.normal.periods,
        "normals": [
            output.get_json_fields(arguments, comparison.normal)
            | {name: output.to_json_array(array) for name, array in comparison.get_value_columns().items()}
            | {name: array.tolist() for name, array in comparison.get_count_columns().items()}
            for comparison in comparisons
        ],
        "misses": output.get_json_misses(arguments, misses),
    }
    file.write(output.encode_json(document) + "\n")


def _align_series(arguments: QueryArguments, normal: Normal, series: Series | None) -> Series:
    """Return `series` with one element per period of `normal`. A period that it lacks, such as 02-29, is empty."""
    indexes = []
    if series:
        indexes_by_period = {period: index for index, period in enumerate(normal.periods)}
        labels = format_time_labels(series.times, arguments.interval, series.time_zone)
        indexes = [indexes_by_period[label[len("YYYY-") :]] for label in labels]
    empty_values = {
        "times": np.datetime64("NaT", "s"),
        "values": np.float32("nan"),
        "hours": np.uint32(0),
        "provisional": np.False_,
        "expected_hours": np.uint32(0),
    }
    arrays: dict[str, Any] = {name: np.full(len(normal.periods), value) for name, value in empty_values.items()}
    if series:
        for name, array in arrays.items():
            array[indexes] = getattr(series, name)
    return Series(*normal[:5], **arrays, missing_hours=None, time_zone=normal.time_zone, cell_count=0)
