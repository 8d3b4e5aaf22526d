"""The weather service encodes the catalog and each block format as commit d297bdf did."""

import zlib
from base64 import b64decode

import msgspec
import numpy as np
import pytest

from tests.compatibility import golden
from tests.compatibility.weather_values import HOURS, PROVISIONAL, TEMPERATURE, WIND
from weather_service.domain.coverage import Coverage, MeasureHours
from weather_service.domain.grid import Extent, Grid
from weather_service.domain.intervals import IntervalSet
from weather_service.domain.measures import Measure, MeasureKind
from weather_service.storage.catalog import CatalogEntry, Dataset, StoredMeasure, encode_dataset
from weather_service.storage.codec import decode_block, encode_block
from weather_service.storage.coverage_codec import decode_coverage, encode_coverage

PRECIPITATION = Measure(
    name="tp", unit="m", kind=MeasureKind.ACCUMULATION, description="precipitation", compact_step=0.5, aliases=("rain",)
)
AIR_TEMPERATURE = Measure(name="t", unit="K", kind=MeasureKind.INSTANT, description="temperature")

# `dataset` sets every field to a non-default value, and `dataset_defaults` sets only the required fields.
DATASETS = {
    "dataset": Dataset(
        name="era5",
        grid=Grid(
            latitude_step=0.25,
            longitude_step=0.5,
            latitude_origin=0.125,
            longitude_origin=0.0625,
            key_decimals=4,
            step_assumed=True,
        ),
        extent=Extent(north=60.125, west=350.0625, south=50.125, east=2.0625),
        measures={"tp": StoredMeasure(measure=PRECIPITATION, first_month=588, last_month=599, cumulative=True)},
        compact=True,
        created=1,
        revision=2,
        dropping=True,
    ),
    "dataset_defaults": Dataset(
        name="era5",
        grid=Grid(latitude_step=0.25, longitude_step=0.5),
        extent=Extent(north=60.0, west=350.0, south=50.0, east=2.0),
        measures={"t": StoredMeasure(measure=AIR_TEMPERATURE, first_month=588, last_month=599)},
    ),
}

# The `values`, `provisional` and `step` arguments of `encode_block`.
BLOCK_INPUTS = {
    "float32": (TEMPERATURE, None, None),
    "float32_with_step": (TEMPERATURE, None, 0.25),
    "float32_all_provisional": (TEMPERATURE, ~np.isnan(TEMPERATURE), None),
    "float32_bitmap": (TEMPERATURE, PROVISIONAL, None),
    "quantized_bitmap": (WIND, PROVISIONAL, None),
}


@pytest.mark.parametrize("name", golden.CATALOG_JSON)
def test_catalog_encoding(name):
    assert encode_dataset(DATASETS[name]) == golden.CATALOG_JSON[name]


@pytest.mark.parametrize("name", golden.CATALOG_JSON)
def test_catalog_decoding(name):
    assert msgspec.json.decode(golden.CATALOG_JSON[name], type=Dataset) == DATASETS[name]


def test_coverage_encoding():
    read, loaded, final, pending = (IntervalSet([10, stop]) for stop in (40, 30, 20, 15))
    hours = MeasureHours(read, loaded, final, ((7, pending),))
    coverage = Coverage(np.array([-5, 3]), np.array([0, 1, 0]), [{}, {"t": hours}])
    stored_hours = {"read": [10, 30], "loaded": [10, 20], "final": [10, 10], "pending": [[7, [10, 5]]]}
    stored = {"boundaries": [-5, 8], "region_indexes": [0, 1, 0], "regions": [{}, {"t": stored_hours}]}
    assert msgspec.msgpack.decode(zlib.decompress(encode_coverage(coverage))) == stored
    assert decode_coverage(zlib.compress(msgspec.msgpack.encode(stored))) == coverage


def test_coverage_attribute_names():
    attributes = msgspec.to_builtins(CatalogEntry("datasets", "era5", 7, "{}", coverage=b"x", coverage_digest="ab"))
    assert (attributes["Coverage"], attributes["CoverageDigest"]) == ("eA==", "ab")


def test_measure_kinds():
    assert set(golden.MEASURE_KINDS) <= {kind.value for kind in MeasureKind}


@pytest.mark.parametrize("name", golden.BLOCKS)
def test_block_encoding(name):
    """This also fails if a pcodec upgrade changes its output. Verify then that earlier releases can decode it."""
    assert encode_block(*BLOCK_INPUTS[name]) == b64decode(golden.BLOCKS[name])


@pytest.mark.parametrize("name", golden.BLOCKS)
def test_block_decoding(name):
    expected_values, expected_provisional, _ = BLOCK_INPUTS[name]
    block = decode_block(b64decode(golden.BLOCKS[name]), len(HOURS))
    assert block.values.tobytes() == expected_values.tobytes()
    np.testing.assert_array_equal(block.provisional, expected_provisional)
