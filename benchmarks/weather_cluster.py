"""The CPU time and memory of the load command, when a local Dask cluster writes to the DynamoDB emulator."""

import tempfile

import numpy as np
from distributed import LocalCluster

from benchmarks.processes import run_tracegrid
from benchmarks.tables import print_table
from tests.compatibility.stores import call_dynamodb
from tests.support.emulator import run_emulator
from tests.weather_service.ingest import writers

STORE_OPTION = "--store=dynamodb:cluster"
LOOPBACK_SETTINGS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}


def count_items(table_name):
    page = call_dynamodb("Scan", TableName=table_name, Select="COUNT")
    item_count = page["Count"]
    while start_key := page.get("LastEvaluatedKey"):
        page = call_dynamodb("Scan", TableName=table_name, Select="COUNT", ExclusiveStartKey=start_key)
        item_count += page["Count"]
    return item_count


def main(quick=False):
    axis, rows = np.arange(20 if quick else 45) / 4, []
    values = writers.make_temperatures(744, len(axis), len(axis))
    with (
        tempfile.TemporaryDirectory() as directory,
        run_emulator(),
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=directory, **LOOPBACK_SETTINGS) as cluster,
    ):
        paths = [
            writers.write_netcdf(f"{directory}/{year}.nc", axis, axis, f"{year}-01-01T00", t2m=values)
            for year in range(2000, 2010)
        ]
        run_tracegrid("init", STORE_OPTION)
        for file_count in (1, 10):
            options = STORE_OPTION, f"--scheduler={cluster.scheduler_address}", f"--dataset=d{file_count}"
            usage = run_tracegrid("weather", "load", *paths[:file_count], *options)
            item_count = count_items(f"cluster-weather.d{file_count}")
            rows.append([item_count, usage.cpu_seconds, round(usage.peak_mb)])
    print_table(["items written", "command CPU s", "command peak MB"], rows)
