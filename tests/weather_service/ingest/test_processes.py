"""The load command as a subprocess, worker processes, and Dask."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

from common.errors import Aborted, Unavailable
from common.store import MissingTable, open_store
from common.store.schema import initialize_store
from tests.support.servers import find_free_address
from tests.weather_service.ingest.harness import LoaderHarness
from tests.weather_service.ingest.writers import make_temperatures, write_grib, write_netcdf
from weather_service.ingest import loader, workers
from weather_service.ingest.tile_tasks import TileWriter, WorkerStore
from weather_service.storage import catalog

FIRST_HOUR = "2019-12-01T00"
AXES = np.arange(12.0, 0, -1), np.arange(10.0)
CLUSTER_SETTINGS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def start_load(sqlite_location, tmp_path):
    """Yield a function that runs a load in a subprocess, with small tiles so that it makes many writes."""
    processes = []
    program = (
        "from weather_service.ingest import tiling; tiling.TARGET_TILE_VALUES = 744;"
        "tiling.MAX_TILE_VALUES = 744 * 9;"
        "from tracegrid_cli.main import main; main()"
    )
    (tmp_path / "scratch").mkdir()

    def spawn_load(*arguments):
        command = [sys.executable, "-c", program, "weather", "load", *arguments, "--store", sqlite_location]
        environment = os.environ | {"TRACEGRID_SCRATCH": str(tmp_path / "scratch")}
        processes.append(
            psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        )
        return processes[-1]

    yield spawn_load
    for process in processes:
        if process.poll() is None:
            process.kill()
        process.communicate()


async def wait_for_first_block(harness, process):
    while process.poll() is None:
        try:
            if await harness.read_blocks():
                return
        except MissingTable:
            pass
        await asyncio.sleep(0.002)
    raise AssertionError(process.stderr.read())


async def test_concurrent_reruns_complete_killed_load(harness, start_load, tmp_path):
    axes = np.arange(30.0), np.arange(30.0)
    path = write_netcdf(tmp_path / "a.nc", *axes, FIRST_HOUR, chunks=(1, 30, 30), t2m=make_temperatures(100, 30, 30))
    killed = start_load(path, "--workers=2")
    await wait_for_first_block(harness, killed)
    children = killed.children()
    killed.send_signal(signal.SIGKILL)
    killed.communicate(timeout=60)  # its workers share this pipe, so it closes when they exit
    assert len(children) >= 2
    assert 0 < len(await harness.read_blocks()) < 900
    assert list((tmp_path / "scratch").iterdir())

    assert [process.wait(120) for process in [start_load(path), start_load(path)]] == [0, 0]
    await harness.load_files(path, dataset="reference")
    assert await harness.read_blocks() == await harness.read_blocks("reference")
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
async def test_interrupted_load_cleans_up(harness, start_load, tmp_path, stop_signal):
    axes = np.arange(40.0), np.arange(40.0)
    process = start_load(
        write_netcdf(tmp_path / "a.nc", *axes, FIRST_HOUR, chunks=(1, 40, 40), t2m=make_temperatures(24, 40, 40))
    )
    await wait_for_first_block(harness, process)
    reserved_revision = (await harness.read_dataset()).revision
    process.send_signal(stop_signal)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert (await harness.read_dataset()).revision > reserved_revision
    assert not list((tmp_path / "scratch").iterdir())


async def test_worker_starts_with_sigint_blocked():
    with workers.open_local_pool(0, 1, may_crash=True) as pool:
        assert signal.SIGINT in await pool.run(partial(signal.pthread_sigmask, signal.SIG_BLOCK, ()))
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, ())


async def test_eccodes_crash_error_names_file(cli, harness, tmp_path):
    valid_file = write_grib(tmp_path / "valid_file", *AXES, FIRST_HOUR, make_temperatures(1, 12, 10))
    corrupt_data = bytearray(valid_file.read_bytes())
    corrupt_data[61] = 1  # corrupts the length of the grid definition section
    (corrupt_file := tmp_path / "corrupt_file").write_bytes(corrupt_data)
    assert cli("weather", "load", valid_file, corrupt_file, valid_file, ok=False).stderr.startswith(
        f"Error: {corrupt_file} "
    )
    assert await harness.dump_store() == []


async def test_dask_stores_identical_blocks(harness, tmp_path, small_tiles):
    values = make_temperatures(30, 12, 10)
    files = (
        write_grib(tmp_path / "a", *AXES, FIRST_HOUR, values),
        write_netcdf(tmp_path / "b", *AXES, FIRST_HOUR, d2m=values),
    )
    with LocalCluster(n_workers=1, threads_per_worker=2, local_directory=str(tmp_path), **CLUSTER_SETTINGS) as cluster:
        await harness.load_files(*files, scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 30
    await harness.load_files(*files, dataset="local")
    assert await harness.read_blocks() == await harness.read_blocks("local")


def prepare_worker(kill_marker_path):
    """Lower the tile limits as `small_tiles` does, and make one worker die just after its first write."""
    from weather_service.ingest import tile_tasks, tiling

    async def write_then_die(*arguments):
        counts = await write_blocks(*arguments)
        with suppress(FileExistsError):
            kill_marker_path.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)
        return counts

    write_blocks, tile_tasks.write_blocks = tile_tasks.write_blocks, write_then_die
    tiling.TARGET_TILE_VALUES, tiling.MAX_TILE_VALUES = 744 * 4, 744 * 9


async def test_killed_dask_worker_loses_nothing(harness, dynamodb_location, tmp_path, small_tiles, monkeypatch):
    """The workers transpose and write by themselves: this process can do neither."""
    values = make_temperatures(750, 3, 4)
    path = write_netcdf(tmp_path / "a", np.arange(3.0), np.arange(4.0), FIRST_HOUR, chunks=(1, 3, 4), t2m=values)
    _, expected_counts = await harness.load_files(path)
    monkeypatch.delattr(loader, "write_blocks")
    monkeypatch.delattr(loader._TileExecutor, "_stage_tile")
    async with open_store(dynamodb_location, "weather") as store:
        await initialize_store(store, catalog.SCHEMA)
        dynamodb = LoaderHarness(store, dynamodb_location)
        with (
            LocalCluster(
                n_workers=2, threads_per_worker=1, local_directory=str(tmp_path), **CLUSTER_SETTINGS
            ) as cluster,
            Client(cluster) as client,
        ):
            client.run(prepare_worker, tmp_path / "killed")
            _, counts = await dynamodb.load_files(path, scheduler=cluster.scheduler_address)
        assert (tmp_path / "killed").exists()
        assert counts.stored_value_count == expected_counts.stored_value_count == values.size
        assert await dynamodb.read_blocks() == await harness.read_blocks()
        assert (await dynamodb.read_dataset()).coverage == (await harness.read_dataset()).coverage


async def test_worker_rejects_another_store(harness, tmp_path):
    plan, _ = await harness.load_files(
        write_netcdf(tmp_path / "a", *AXES, FIRST_HOUR, t2m=make_temperatures(2, 12, 10))
    )
    write_tile = TileWriter(WorkerStore(harness.location, None), "era5", dataset_created=1)
    with pytest.raises(Aborted, match="another AWS account or region"):
        await asyncio.to_thread(write_tile, next(plan.iter_tiles()))


async def test_unreachable_scheduler_stores_nothing(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "CONNECT_TIMEOUT_SECONDS", 0.2)
    path = write_netcdf(tmp_path / "a", *AXES, FIRST_HOUR, t2m=make_temperatures(2, 12, 10))
    await harness.assert_load_rejected(
        "cannot reach the Dask scheduler", path, scheduler=f"tcp://{find_free_address()}"
    )


async def test_cancelled_cluster_task_raises_unavailable():
    class CancellingExecutor(Executor):
        def submit(self, *_):
            (future := Future()).cancel()
            return future

    with pytest.raises(Unavailable, match="lost the connection"):
        await anext(workers.WorkerPool(CancellingExecutor(), 1).map_ordered(str, [1]))


async def test_small_load_starts_no_process(harness, tmp_path, monkeypatch):
    monkeypatch.delattr(workers, "ProcessPoolExecutor")
    await harness.load_files(write_netcdf(tmp_path / "a", *AXES, FIRST_HOUR, t2m=make_temperatures(744, 12, 10)))
    assert len(await harness.read_blocks()) == 120


@pytest.fixture
def load_arguments(tmp_path):
    path = write_netcdf(tmp_path / "a.nc", *AXES, FIRST_HOUR, t2m=make_temperatures(1488, 12, 10))
    return path, "--area", "2,-1,1,2", "--precision", "compact", "--dataset", "site"


async def test_cli_dry_run_prints_summary(cli, harness, load_arguments):
    output = cli("weather", "load", *load_arguments, "--dry-run").stdout
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert {"cells 6", "items 12", "write units 12", "months 2019-12 to 2020-01"} < set(lines)
    assert lines[-1].startswith("dollars under $0.01 to write")
    assert await harness.dump_store() == []


def test_cli_rejects_invalid_options(cli, load_arguments):
    assert "four numbers" in cli("weather", "load", load_arguments[0], "--area", "1,2", ok=False).stderr
    assert "--from must be a month" in cli("weather", "drop", "site", "--from", "2020-01-05", ok=False).stderr
    assert "--measure needs a name" in cli("weather", "drop", "site", "-m", "", "--yes", ok=False).stderr


async def test_cli_drops_measure_months(cli, harness, load_arguments):
    cli("weather", "load", *load_arguments)
    result = cli("weather", "drop", "site", "-m", "t2m, ", "--from", "2020", "--yes")
    assert result.stderr == "Dropped t of site from 2020-01 to 2020-01.\n"
    assert {name for _, name in await harness.read_blocks("site")} == {"t-2019-12"}
