"""Loads from `s3://`, `gs://` and `http://` URLs, against moto and an HTTP server on loopback."""

import csv
import re
import shlex
import signal
import threading
import uuid
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import botocore.session
import netCDF4
import numpy as np
import pytest
import zarr
from distributed import LocalCluster

from tests.support.cli import invoke_cli
from tests.weather_service.ingest.layouts import (
    HOURS,
    HOURS_SINCE_1900,
    TIME_UNITS,
    compute_kelvin,
    compute_rain,
    write_arco,
    write_axes,
    write_forecasts,
    write_series,
)
from tests.weather_service.ingest.test_processes import CLUSTER_SETTINGS
from tests.weather_service.ingest.writers import (
    encode_grib_message,
    make_temperatures,
    write_grib,
    write_legacy_netcdf,
    write_netcdf,
)
from weather_service.domain.areas import Area
from weather_service.domain.months import parse_month
from weather_service.ingest.readers import remote
from weather_service.ingest.readers.grib_messages import parse_message_length

AXES = np.arange(50, 25, -0.25), np.arange(0, 25, 0.25)
FIRST_HOUR = "2024-02-29T12"
MARCH = {"first_month": parse_month("2024-03"), "last_month": parse_month("2024-03")}


class RangeRequestHandler(SimpleHTTPRequestHandler):
    """Serves byte ranges, records each response, and injects the server's pending faults."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "error":
            return self.send_error(503)
        if not path.is_file():
            return super().do_GET()
        data = path.read_bytes()
        if match and self.server.supports_ranges:
            start, stop = int(match[1]), min(int(match[2]) + 1, len(data))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            data = data[start:stop]
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        self.server.responses.append((self.path, len(data)))
        return self.wfile.write(data[: len(data) // 2] if fault == "disconnect" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeRequestHandler, directory=tmp_path)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.responses, server.faults, server.supports_ranges = [], [], True
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def upload_directory(moto_endpoint, monkeypatch):
    """Return a function that copies a directory to a new bucket, and returns the bucket's name."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", moto_endpoint)  # the XML API of Cloud Storage is that of S3
    client = botocore.session.get_session().create_client("s3", "us-east-1")

    def copy_to_bucket(directory, acl="public-read", bucket=None):
        client.create_bucket(Bucket=(bucket := bucket or uuid.uuid4().hex), ACL=acl)
        for path in filter(Path.is_file, directory.rglob("*")):
            client.put_object(Bucket=bucket, Key=str(path.relative_to(directory)), Body=path.read_bytes(), ACL=acl)
        return bucket

    return copy_to_bucket


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(write_series(path.with_suffix(".nc"), HOURS, {"t2m": compute_kelvin(HOURS)}), "data.nc")


def make_netcdf_writer(file_format):
    values = {"t2m": compute_kelvin(HOURS), "tp": compute_rain(HOURS)}
    return lambda path: write_series(path, HOURS, values, file_format=file_format)


def write_masked_grib(path, edition):
    values = make_temperatures(3, 100, 100)
    values[:, 0, 0] = np.nan
    write_grib(path, *AXES, FIRST_HOUR, values, edition=edition, experimentVersionNumber="0005")


SMALL_AXES, SMALL_VALUES = (AXES[0][:3], AXES[1][:3]), make_temperatures(30, 3, 3)
WRITERS = {
    "netcdf4": lambda path: write_netcdf(
        path, *SMALL_AXES, FIRST_HOUR, expver=["0001"] * 20 + ["0005"] * 10, t2m=SMALL_VALUES
    ),
    "netcdf3 packed": lambda path: write_legacy_netcdf(path, *SMALL_AXES, FIRST_HOUR, SMALL_VALUES, 0.01, 280),
    "netcdf3 classic": make_netcdf_writer("NETCDF3_CLASSIC"),
    "netcdf3 64-bit data": make_netcdf_writer("NETCDF3_64BIT_DATA"),
    "forecasts": lambda path: write_forecasts(path, "tp", lambda start, step: compute_rain(start + step)),
    "small grib": lambda path: write_grib(path, *SMALL_AXES, FIRST_HOUR, SMALL_VALUES),
    "masked grib 1": partial(write_masked_grib, edition=1),
    "masked grib 2": partial(write_masked_grib, edition=2),
    "zarr": lambda path: write_arco(path, {"2m_temperature": ("t2m", compute_kelvin(HOURS[:5]))}, hour_count=5),
    "zip": write_zip,
}


async def assert_same_as_local(harness, url, *paths, **options):
    await harness.load_files(url, **options)
    await harness.load_files(*paths, dataset="local", **options)
    assert await harness.read_blocks() == await harness.read_blocks("local") != {}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
async def test_url_stores_same_blocks_as_file(harness, tmp_path, server, write):
    write(tmp_path / "a b")
    await assert_same_as_local(harness, f"{server.url}/a%20b", tmp_path / "a b", area=Area(50, 0, 49.5, 10.25))


@pytest.mark.parametrize("name", ["netcdf4", "zarr"])
async def test_server_without_ranges(harness, tmp_path, server, name):
    server.supports_ranges = False
    WRITERS[name](tmp_path / "a")
    await assert_same_as_local(harness, f"{server.url}/a", tmp_path / "a")


@pytest.mark.parametrize(
    ("scheme", "acl"), [("http", None), ("s3", "public-read"), ("s3", "private"), ("gs", "public-read")]
)
async def test_glob(harness, tmp_path, server, upload_directory, scheme, acl):
    for month in ("202402", "202403", "202503"):
        (tmp_path / "data" / month).mkdir(parents=True)
        write_netcdf(
            tmp_path / "data" / month / "e5.2t.nc",
            [50],
            [10],
            f"{month[:4]}-{month[4:]}-01T00",
            t2m=SMALL_VALUES[:, :1, :1],
        )
        (tmp_path / "data" / month / "e5.2d.nc").write_text("not requested")
    WRITERS["zarr"](tmp_path / "data/202403/e5.2t.zarr")
    root = f"{scheme}://{upload_directory(tmp_path / 'data', acl)}" if acl else f"{server.url}/data"
    await assert_same_as_local(harness, f"{root}/2024*/*.2t.*", tmp_path / "data/2024*/*.2t.*", points=[(50, 10)])
    assert {name for _, name in await harness.read_blocks()} == {"t-2024-02", "t-2024-03"}


async def test_one_month_of_arco_reads_no_other_chunk(harness, tmp_path, server):
    hours = np.arange(-24, 24)
    variables = {"2m_temperature": ("t2m", compute_kelvin(hours)), "total_precipitation": ("tp", compute_rain(hours))}
    write_arco(tmp_path / "a", variables, first_hour=-24, valid_time_start="1940-01-01", valid_time_stop="2024-03-01")
    await harness.load_files(f"{server.url}/a", measures=["t"], points=[(50, 10)], **MARCH)
    chunks = {match.groups() for path, _ in server.responses if (match := re.fullmatch(r"/a/(\w+)/(\d+)\.0\.0", path))}
    assert chunks == {("2m_temperature", str(HOURS_SINCE_1900 + hour)) for hour in range(24)}


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (partial(write_netcdf, chunks=(48, 20, 20)), {"area": Area(50, 0, 49, 1)}),
        (lambda *arguments, t2m: write_legacy_netcdf(*arguments, t2m, 0.01, 280), {"area": Area(50, 0, 49, 1)}),
        (
            lambda *arguments, t2m: write_grib(*arguments, t2m, bitsPerValue=24),
            {"last_month": parse_month("2024-02"), "points": [(50, 0)]},
        ),
    ],
    ids=["netcdf4", "netcdf3", "grib"],
)
async def test_selection_fetches_part_of_file(harness, tmp_path, server, write, options):
    write(tmp_path / "a", *AXES, "2024-02-29T22", t2m=make_temperatures(48, 100, 100))
    await assert_same_as_local(harness, f"{server.url}/a", tmp_path / "a", **options)
    assert sum(byte_count for _, byte_count in server.responses) < (tmp_path / "a").stat().st_size / 3


@pytest.mark.parametrize("name", ["netcdf4", "small grib", "zarr"])
async def test_failed_reads_are_retried(harness, tmp_path, server, name):
    WRITERS[name](tmp_path / "a")
    server.faults = ["disconnect", None, "error", None, "disconnect", None, None, "error"]
    await assert_same_as_local(harness, f"{server.url}/a", tmp_path / "a")
    assert server.faults == []


async def test_persistent_failure_names_url_without_query(harness, server, monkeypatch):
    monkeypatch.setattr(remote, "INITIAL_BACKOFF_SECONDS", 0.001)
    server.faults = ["error"] * 1000
    await harness.assert_load_rejected(
        f"^{server.url}/a.nc cannot be read: (?!.*(secret|zgroup)).*503", f"{server.url}/a.nc?signature=secret"
    )


@pytest.mark.parametrize(
    ("path", "cause"),
    [("a.nc", "does not exist"), ("*.nc", "matches no file"), ("b.nc", "is truncated"), ("b.grib", "is truncated")],
)
async def test_invalid_url_is_rejected(harness, tmp_path, server, path, cause):
    if path.startswith("b"):
        WRITERS["netcdf3 packed" if path.endswith("nc") else "small grib"](tmp_path / path)
        (tmp_path / path).write_bytes((tmp_path / path).read_bytes()[:-20])
    await harness.assert_load_rejected(re.escape(f"{server.url}/{path} {cause}"), f"{server.url}/{path}")


@pytest.mark.parametrize("name", ["london", "copenhagen", "sierraleone", "uk"])
async def test_real_file_at_url(harness, tmp_path, server, real_data, name):
    (tmp_path / "a").symlink_to(*(real_data / "weather").glob(f"{name}*"))
    await assert_same_as_local(harness, f"{server.url}/a", tmp_path / "a")


def read_mirror_commands(page):
    text = (Path(__file__).parents[3] / page).read_text().replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"^tracegrid (weather load '?(?:s3|gs)://.*)", text, re.MULTILINE)]


@pytest.fixture
def mirrors(tmp_path, upload_directory, server, monkeypatch):
    """Fill the buckets of NCAR and ARCO-ERA5 with a few days, in their layouts."""

    def make_ncar_path(directory, parameter):
        (parent := tmp_path / "ncar" / directory / "202403").mkdir(parents=True, exist_ok=True)
        return parent / f"{directory}.{parameter}.ll025sc.2024030100_2024033123.nc"

    axes = {"time": (HOURS_SINCE_1900 + HOURS, TIME_UNITS)}
    write_axes(make_ncar_path("e5.oper.an.sfc", "128_167_2t"), axes, {"VAR_2T": (compute_kelvin(HOURS), {})})
    for directory, parameter, name in ("meanflux", "235_055_mtpr", "MTPR"), ("accumu", "128_169_ssrd", "SSRD"):
        path, names = (
            make_ncar_path(f"e5.oper.fc.sfc.{directory}", parameter),
            ("forecast_initial_time", "forecast_hour"),
        )
        write_forecasts(path, name, lambda start, step: compute_rain(start + step) / 3.6, names=names)
    for path in (tmp_path / "ncar").rglob("*.nc"):
        with netCDF4.Dataset(path, "a") as file:
            file["latitude"][:], file["longitude"][:] = [51.5, 51.25], [0, 0.25]
    upload_directory(tmp_path / "ncar", bucket="nsf-ncar-era5")

    variables = {
        "2m_temperature": ("t2m", compute_kelvin(HOURS[:25])),
        "total_precipitation": ("tp", compute_rain(HOURS[:25])),
    }
    store = write_arco(
        tmp_path / "gcp-public-data-arco-era5/ar/full_37-1h-0p25deg-chunk-1.zarr-v3", variables, hour_count=25
    )
    group = zarr.open_group(store)
    group["latitude"][:], group["longitude"][:] = [51.5, 51.25], [0, 0.25]
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)  # moto does not decode the escaped dashes of this bucket


def test_documented_commands_load_from_mirrors(mirrors, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    commands = read_mirror_commands("README.md") + read_mirror_commands("docs/weather-sources.md")
    expected_values = [("t", 291.5), ("t", 291.5), ("tp", 0.0069), ("ssrd", 0.0069 / 3.6), ("tp", 0.0069)]
    for index, (command, (measure, expected)) in enumerate(zip(commands, expected_values, strict=True)):
        environment = {"TRACEGRID_STORE": f"sqlite:{tmp_path / str(index)}"}
        invoke_cli(*command, env=environment)
        query = (
            f"weather get 51.5 0 -m {measure} --from 2024-03-01 --to 2024-03-01 --by day --units native --format csv"
        )
        [row] = csv.DictReader(invoke_cli(*query.split(), env=environment).stdout.splitlines())
        assert float(next(value for name, value in row.items() if name.startswith(f"{measure} "))) == pytest.approx(
            expected, rel=1e-4
        )


def test_length_of_large_grib_1_message():
    axis = np.arange(1700) / 100
    data = encode_grib_message(axis, axis, FIRST_HOUR, make_temperatures(1, 1700, 1700)[0], bitsPerValue=24)
    assert parse_message_length(data[:2048], lambda start, count: data[start : start + count]) == len(data) > 2**23


async def test_dask_workers_read_url(harness, tmp_path, server):
    WRITERS["netcdf4"](tmp_path / "a")
    with LocalCluster(n_workers=1, local_directory=str(tmp_path), **CLUSTER_SETTINGS) as cluster:
        await harness.load_files(f"{server.url}/a", scheduler=cluster.scheduler_address)
    await harness.load_files(tmp_path / "a", dataset="local")
    assert await harness.read_blocks() == await harness.read_blocks("local") != {}
