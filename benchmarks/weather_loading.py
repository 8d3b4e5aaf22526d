"""The time, memory and write units of loading weather files.

The full run needs 10 GB in the temporary directory. The table of write units needs real files in TRACEGRID_TEST_DATA.
"""

import asyncio
import math
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from pathlib import Path

import boto3
import eccodes
import netCDF4
import numpy as np

from benchmarks.processes import run_python, run_tracegrid
from benchmarks.tables import print_table
from common.errors import InvalidArgument
from common.store.limits import compute_write_units
from common.store.schema import open_initialized_store
from tests.support.emulator import run_emulator
from tests.weather_service.ingest import writers
from weather_service.domain.months import get_hour_count
from weather_service.ingest.job import LoadJob, run_dry_run, run_load
from weather_service.ingest.plan import LoadOptions
from weather_service.storage import catalog, codec

HOUR_COUNT = 744
FIRST_HOUR = "2019-12-01T00"
CHUNK_SHAPE = (93, 91, 180)  # close to the NetCDF library's default for a global month
SAMPLE_MESSAGE_COUNT = 24


def make_global_axes(row_count, column_count):
    return np.linspace(90, -90, row_count), np.arange(column_count) * 360 / column_count


def iter_global_chunks(row_count, column_count):
    """Yield (first hour offset, values) for each chunk of hours. A cell's later chunks are other cells' first chunk."""
    values = writers.make_temperatures(CHUNK_SHAPE[0], row_count, column_count)
    for hour in range(0, HOUR_COUNT, len(values)):
        yield hour, np.roll(values, hour, axis=1)


def write_global_netcdf(path, *grid_shape):
    with netCDF4.Dataset(path, "w") as file:
        writers.add_axes(file, *make_global_axes(*grid_shape), writers.make_timestamps(FIRST_HOUR, HOUR_COUNT))
        variable = file.createVariable(
            "t2m", "f4", writers.DIMENSIONS, zlib=True, complevel=1, chunksizes=CHUNK_SHAPE, fill_value=np.nan
        )
        for hour, values in iter_global_chunks(*grid_shape):
            variable[hour : hour + len(values)] = values


def write_global_grib(path, *grid_shape):
    for hour, values in iter_global_chunks(*grid_shape):
        writers.write_grib(path, *make_global_axes(*grid_shape), np.datetime64(FIRST_HOUR) + hour, values)


def estimate_codec_seconds(netcdf_path, grib_path):
    """Return the CPU seconds to decode each file once and encode every block, extrapolated from a sample."""
    with netCDF4.Dataset(netcdf_path) as file:
        file.set_auto_mask(False)
        start_time = time.process_time()
        sample = file["t2m"][:, : CHUNK_SHAPE[1], : 2 * CHUNK_SHAPE[2]]
        sample_fraction = sample.size / file["t2m"].size
        netcdf_seconds = (time.process_time() - start_time) / sample_fraction
    blocks = sample.reshape(HOUR_COUNT, -1).T.copy()
    start_time = time.process_time()
    for cell_values in blocks:
        codec.encode_block(cell_values)
    encode_seconds = (time.process_time() - start_time) / sample_fraction
    start_time = time.process_time()
    with open(grib_path, "rb") as file:
        for _ in range(SAMPLE_MESSAGE_COUNT):
            eccodes.codes_get_values(message := eccodes.codes_grib_new_from_file(file))
            eccodes.codes_release(message)
    grib_seconds = (time.process_time() - start_time) * HOUR_COUNT / SAMPLE_MESSAGE_COUNT
    return netcdf_seconds + encode_seconds, grib_seconds + encode_seconds


def report_global_load(row_count, column_count):
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        paths = f"{directory}/global.nc", f"{directory}/global.grib"
        with ProcessPoolExecutor(1) as pool:
            grib_future = pool.submit(write_global_grib, paths[1], row_count, column_count)
            write_global_netcdf(paths[0], row_count, column_count)
            grib_future.result()
        for title, path, codec_seconds in zip(("NetCDF", "GRIB"), paths, estimate_codec_seconds(*paths), strict=True):
            with tempfile.TemporaryDirectory() as store:
                result = run_tracegrid("weather", "load", path, f"--store=sqlite:{store}")
            rows.append([title, result.wall_seconds, result.cpu_seconds, codec_seconds, round(result.peak_mb)])
    title_header = f"a global month, {row_count} x {column_count:,} x {HOUR_COUNT}, into SQLite"
    print_table([title_header, "wall s", "CPU s", "CPU s to decode and encode alone (sampled)", "peak MB"], rows)


def run_baseline_loader(path):
    """Load as the baseline design does: one latitude at a time, with each month as a List of Numbers."""
    key_types = {"lat-lng": "HASH", "measure-year-mon": "RANGE"}
    table = boto3.resource("dynamodb").create_table(
        TableName="baseline",
        KeySchema=[{"AttributeName": name, "KeyType": key_type} for name, key_type in key_types.items()],
        AttributeDefinitions=[{"AttributeName": name, "AttributeType": "S"} for name in key_types],
        BillingMode="PAY_PER_REQUEST",
    )
    with netCDF4.Dataset(path) as file, table.batch_writer() as batch:
        file.set_auto_mask(False)
        longitudes = file["longitude"][:]
        for row, latitude in enumerate(file["latitude"][:]):
            for longitude, cell_values in zip(longitudes, file["t2m"][:, row].T, strict=True):
                key = dict(zip(key_types, (f"{latitude:.2f}-{longitude:.2f}", "t-2019-12"), strict=True))
                batch.put_item(key | {"values": [Decimal(str(value)) for value in cell_values]})


def report_regional_load(cells_per_axis):
    with tempfile.TemporaryDirectory() as directory, run_emulator():
        axis = np.arange(cells_per_axis) / 4
        values = writers.make_temperatures(HOUR_COUNT, cells_per_axis, cells_per_axis)
        path = writers.write_netcdf(f"{directory}/region.nc", 60 - axis, axis, FIRST_HOUR, t2m=values)
        run_tracegrid("init", "--store=dynamodb:loading")
        tracegrid_usage = run_tracegrid("weather", "load", path, "--store=dynamodb:loading")
        script = f"from benchmarks.weather_loading import run_baseline_loader; run_baseline_loader({path!r})"
        baseline_usage = run_python("-c", script)
    rows = [["the baseline design's loader", baseline_usage.cpu_seconds], ["Tracegrid", tracegrid_usage.cpu_seconds]]
    print_table(
        [f"a month of {cells_per_axis} x {cells_per_axis} cells, into the emulator", "CPU s, with start-up"], rows
    )


def compute_number_list_bytes(values):
    """Return the size of a DynamoDB List: 3 bytes, plus 1 per element, plus 1 + ceil(digits / 2) per Number."""
    digit_counts = (len(Decimal(str(value)).normalize().as_tuple().digits) for value in values[~np.isnan(values)])
    return 3 + sum(2 + math.ceil(digit_count / 2) for digit_count in digit_counts)


def compute_baseline_write_units(block):
    overhead_bytes = len(f"lat-lng{block.cell}measure-year-mon{block.measure_month}values")
    values = codec.decode_block(block.data, get_hour_count(block.month_index)).values
    return compute_write_units(overhead_bytes + compute_number_list_bytes(values))


async def measure_write_units(path):
    with tempfile.TemporaryDirectory() as directory:
        location = f"sqlite:{directory}"
        plan, write_counts = await run_load(LoadJob([str(path)], location))
        lossless = write_counts.cost
        _, compact = await run_dry_run(LoadJob([str(path)], location, LoadOptions("compact", compact=True)))
        async with open_initialized_store(location, catalog.SCHEMA) as store:
            pages = store.iter_pages(plan.new_dataset.block_table)
            baseline_units = sum([compute_baseline_write_units(block) async for page in pages for block in page])
    means = (units / lossless.items for units in (baseline_units, lossless.write_units, compact.write_units))
    return [path.name, *means, lossless.write_units / baseline_units]


def report_write_units(directory):
    rows = []
    for path in sorted(directory.iterdir()):
        try:
            rows.append(asyncio.run(measure_write_units(path)))
        except InvalidArgument:  # the file is not hourly weather
            continue
    print_table(["mean write units per cell and month", "baseline", "lossless", "compact", "lossless / baseline"], rows)


def main(quick=False):
    report_global_load(*((181, 360) if quick else (721, 1440)))
    report_regional_load(20 if quick else 50)
    if data_directory := os.environ.get("TRACEGRID_TEST_DATA"):
        if not quick:
            report_write_units(Path(data_directory, "weather"))
    else:
        print("\nSet TRACEGRID_TEST_DATA to measure the write units of real files.")
