"""Calls through the generated stub, with enums as lower-case words."""

import numpy as np
import xarray as xr

from tests.weather_service.queries.samples import CENTRE
from tracegrid.weather.v1 import weather_pb2 as pb

ENUM_PREFIXES = {"interval": "INTERVAL", "units": "UNITS", "daily_statistic": "STATISTIC"}


def build_fields(measures, *, points=(CENTRE,), area=None, statistics="", **fields):
    """`measures` and `statistics` are separated by spaces. `area` is (north, west, south, east)."""
    fields |= {name: f"{prefix}_{fields[name].upper()}" for name, prefix in ENUM_PREFIXES.items() if name in fields}
    if area:
        fields["area"] = dict(zip(("north", "west", "south", "east"), area, strict=True))
    else:
        fields["points"] = [{"latitude": latitude, "longitude": longitude} for latitude, longitude in points]
    return fields | {
        "measures": measures.split(),
        "statistics": [f"STATISTIC_{name.upper()}" for name in statistics.split()],
    }


async def get_series(client, measures, **options):
    call = client.stub.StreamSeries(pb.StreamSeriesRequest(**build_fields(measures, **options)))
    return [series async for response in call for series in response.series]


async def get_normals(client, measures, **options):
    call = client.stub.StreamNormals(pb.StreamNormalsRequest(**build_fields(measures, **options)))
    return [normal async for response in call for normal in response.normals]


async def get_fields(client, measures, area, **options):
    call = client.stub.StreamArea(pb.StreamAreaRequest(**build_fields(measures, area=area, **options)))
    return [field async for response in call for field in response.fields]


def merge_fields(fields):
    """Assemble the entries of one measure and statistic as a DataArray over (time, latitude, longitude)."""
    tiles = [
        xr.DataArray(
            np.array(field.values, np.float32).reshape(len(field.start_times), len(field.latitudes), -1),
            {
                "time": np.array(field.start_times, "M8[s]"),
                "latitude": list(field.latitudes),
                "longitude": list(field.longitudes),
            },
        )
        for field in fields
    ]
    bands_by_start_time = {}
    for field, tile in zip(fields, tiles, strict=True):
        bands_by_start_time.setdefault(field.start_times[0], []).append(tile)
    return xr.concat([xr.concat(bands, "latitude") for bands in bands_by_start_time.values()], "time")


def format_gaps(missing_hours):
    return [(gap.first_time.ToJsonString()[:13], gap.last_time.ToJsonString()[:13]) for gap in missing_hours.gaps]
