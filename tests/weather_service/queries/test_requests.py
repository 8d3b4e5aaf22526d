"""An invalid request is rejected with the field's name, regardless of the store's contents."""

import math

from tests.support.assertions import assert_rpc_error
from tests.weather_service.queries.samples import CENTRE, load_measures, make_noise, open_client
from tracegrid.weather.v1.weather_pb2 import (
    StreamAreaRequest,
    StreamMonthsRequest,
    StreamNormalsRequest,
    StreamSeriesRequest,
)

POINT = {"latitude": 41.9, "longitude": 20.8}
AREA = {"north": 42, "west": 20.7, "south": 41.8, "east": 20.9}

COMMON_CASES = [
    ({"points": []}, "points is empty"),
    ({"points": [POINT, {"latitude": 1}]}, "points[1].longitude is missing"),
    ({"points": [{"longitude": 0}]}, "points[0].latitude is missing"),
    *[({"points": [POINT | {"latitude": value}]}, "points[0].latitude") for value in (90.01, -91, math.nan, math.inf)],
    *[({"points": [POINT | {"longitude": value}]}, "points[0].longitude") for value in (360.01, -180.01, math.nan)],
    ({"points": [POINT] * 1001}, "points must have at most 1,000"),
    ({"measures": ["t"] * 501}, "measures must have at most 500"),
    ({"measures": ["t", ""]}, "measures[1]"),
    ({"measures": ["t" * 100_000]}, "measures[0]"),
    ({"units": 9}, "units"),
    ({"dataset": "a/b"}, "dataset"),
]
MONTHS_CASES = [
    *[
        ({"from_month": value}, "from_month")
        for value in ("2019-13", "2019-1", "2019", "2019-12-01", "2019-12\n", "0000-01")
    ],
    ({"to_month": "December"}, "to_month"),
    ({"from_month": "2020-01", "to_month": "2019-12"}, "is after to_month"),
]
SERIES_CASES = [
    *[
        ({"start_date": value}, "start_date")
        for value in ("2019-02-29", "2019-12", "20191201", "0001-01-01", "1/2/2019")
    ],
    ({"end_date": "9999-12-31"}, "end_date must be in the years 1800 to 2300, not 9999-12-31"),
    ({"start_date": "2020-01-02", "end_date": "2020-01-01"}, "is after end_date"),
    *[({"time_zone": value}, "time_zone") for value in ("Mars/Olympus", "../zones", "Europe", "+01:00", "x" * 100_000)],
    ({"time_zone": "america/new york"}, "such as America/New_York"),
    ({"start_date": "2011-12-30", "end_date": "2011-12-30", "time_zone": "Pacific/Apia"}, "Pacific/Apia skipped"),
]
BY_DAY = {"interval": "INTERVAL_DAY"}
COUNT_ABOVE, PERCENTILE = {"statistics": ["STATISTIC_COUNT_ABOVE"]}, {"statistics": ["STATISTIC_PERCENTILE"]}
STATISTICS_CASES = [
    ({"interval": 9}, "interval"),
    ({"statistics": [99]}, "statistics"),
    ({"statistics": [1] * 17}, "statistics must have at most 16"),
    *[
        ({"statistics": [f"STATISTIC_{name}"]}, "threshold is missing")
        for name in ("COUNT_ABOVE", "COUNT_BELOW", "SUM_ABOVE", "SUM_BELOW")
    ],
    ({"threshold": 0}, "threshold is set"),
    *[(COUNT_ABOVE | {"threshold": value}, "threshold must be") for value in (math.nan, math.inf, -1e300)],
    (COUNT_ABOVE | {"threshold": 1, "measures": ["t", "w"]}, "threshold has one unit, but measures has t in K and w"),
    (PERCENTILE, "percentile is missing"),
    ({"percentile": 0}, "percentile is set"),
    *[(PERCENTILE | {"percentile": value}, "percentile must be from 0 to 100") for value in (-1, 100.1, math.nan)],
    (BY_DAY | PERCENTILE | {"percentile": 50, "measures": ["wd"]}, "statistics has PERCENTILE"),
    (BY_DAY | {"daily_statistic": 99}, "daily_statistic"),
    (BY_DAY | {"daily_statistic": "STATISTIC_COUNT_ABOVE", "threshold": 0}, "daily_statistic must be MEAN, MIN"),
    (BY_DAY | {"daily_statistic": "STATISTIC_MAX", "measures": ["wd"]}, "daily_statistic must be MEAN for"),
]
SERIES_CASES += [
    *STATISTICS_CASES,
    (PERCENTILE | {"percentile": 50}, "interval must be DAY, MONTH or YEAR"),
    ({"daily_statistic": "STATISTIC_MAX"}, "daily_statistic requires an interval"),
]
NORMALS_CASES = [
    *[({"interval": name}, "interval must be DAY or MONTH") for name in ("INTERVAL_HOUR", "INTERVAL_YEAR")],
    ({"first_year": 2021}, "first_year 2021 is after last_year 2020"),
    ({"first_year": 91}, "first_year must be from 1800"),
    ({"last_year": 2**32 - 1}, "last_year must be from 1800"),
    ({"time_zone": "Mars/Olympus"}, "time_zone"),
]
AREA_CASES = [
    ({"area": {}}, "area.north is missing"),
    ({"area": {"north": 42, "west": 0, "south": 0}}, "area.east is missing"),
    ({"area": AREA | {"north": 91}}, "area.north must be from -90 to 90"),
    ({"area": AREA | {"west": math.nan}}, "area.west must be from -180 to 360"),
    ({"area": AREA | {"south": 43}}, "area.south 43.0 is greater than area.north 42.0"),
]
MIDNIGHT = {"seconds": 1_546_300_800}
TIME_CASES = [
    ({"area": None}, "area.north is missing"),
    ({"time": MIDNIGHT, "end_date": "2019-01-01"}, "time and end_date are both set"),
    (BY_DAY | {"time": MIDNIGHT}, "interval must be HOUR"),
    ({"time": MIDNIGHT, "daily_statistic": "STATISTIC_MAX"}, "daily_statistic"),
    ({"time": {"seconds": 1_546_302_600}}, "time must be on the hour in UTC, such as 2019-01-01T00:00Z"),
    ({"time": {"seconds": 2**62}}, "time must be in the years 1800 to 2300"),
]


async def test_invalid_request_error_names_field(store):
    await load_measures(store, "2019-01-01T00", dict.fromkeys(["t", "u10", "v10"], make_noise(24)))
    points, area = {"points": [POINT], "measures": ["t"]}, {"area": AREA, "measures": ["t"]}
    async with open_client(store) as client:
        stub = client.stub
        for rpc, request_type, valid_fields, cases in [
            (stub.StreamMonths, StreamMonthsRequest, points, COMMON_CASES + MONTHS_CASES),
            (stub.StreamSeries, StreamSeriesRequest, points, COMMON_CASES + SERIES_CASES),
            (stub.StreamSeries, StreamSeriesRequest, area, [*AREA_CASES, (points, "points and area are both set")]),
            (stub.StreamArea, StreamAreaRequest, area, SERIES_CASES + AREA_CASES + TIME_CASES),
            (stub.StreamNormals, StreamNormalsRequest, points, COMMON_CASES + STATISTICS_CASES + NORMALS_CASES),
        ]:
            assert await rpc(request_type(**valid_fields)).read()
            for fields, expected_text in cases:
                with assert_rpc_error("INVALID_ARGUMENT", expected_text):
                    await rpc(request_type(**valid_fields | fields)).read()


async def test_empty_store_rejects_malformed_request(store):
    async with open_client(store) as client:
        with assert_rpc_error("INVALID_ARGUMENT", "to_month"):
            await client.months(CENTRE, last="2019-123")
        with assert_rpc_error("INVALID_ARGUMENT", "dataset"):
            await client.months(CENTRE, dataset="a/b")


async def test_measure_name_is_not_parsed_as_key(store):
    await load_measures(store, "2019-01-01T00", {"t": make_noise(24)})
    async with open_client(store) as client:
        with assert_rpc_error("NOT_FOUND", "has no measure named"):
            await client.months(CENTRE, ["t-2019", "t\0", "%", "\N{SNOWMAN}"])
