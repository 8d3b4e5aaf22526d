"""Each command's ms from start to exit, in one run. On the emulator the figure is the command's CPU time.

A small input is a vehicle of 178 components, a month of 4 x 4 cells, and 30 years of one cell. A large one is a vehicle
of 4,307, a year of 20 x 20 cells, and 30 years of 2 x 2. A query for points or ids has all cells, or one module's.
"""

import contextlib
import shlex
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.processes import run_tracegrid
from benchmarks.sample_data import (
    STEP_DEGREES,
    THIRTY_YEAR_HOURS,
    YEAR_HOURS,
    generate_id,
    get_ids_by_type,
    make_temperatures,
    make_vehicle,
    write_parts_list,
)
from benchmarks.servers import create_empty_store
from benchmarks.tables import print_columns
from tests.support.servers import ServerProcess
from tests.weather_service.ingest.writers import write_netcdf


class InputSize(NamedTuple):
    module_count: int
    cells_per_module: int
    grid_size: int
    hour_count: int
    long_grid_size: int


def main(quick=False):
    small = InputSize(8, 21, 4, 744, 1)
    large = InputSize(5, 180, 8, YEAR_HOURS, 1) if quick else InputSize(5, 860, 20, YEAR_HOURS, 2)
    configurations = {
        "small: `--server`": ("sqlite", small, True),
        "small: SQLite": ("sqlite", small, False),
        "large: SQLite": ("sqlite", large, False),
        "large: emulator": ("dynamodb", large, False),
    }
    for service, run_commands in ("components", run_component_commands), ("weather", run_weather_commands):
        columns = {}
        for header, (backend, size, uses_server) in configurations.items():
            with create_empty_store(backend) as location, tempfile.TemporaryDirectory() as directory:
                with ServerProcess(service, location) if uses_server else contextlib.nullcontext() as server:
                    run_commands(timer := CommandTimer(service, location, server, Path(directory)), size)
                columns[header] = timer.ms_by_title
        print_columns(f"`tracegrid {service}`", columns)
    help_ms = statistics.median(1000 * run_tracegrid("--help").wall_seconds for _ in range(5))
    print(f"\n`tracegrid --help` takes {help_ms:.0f} ms.")


class CommandTimer:
    """Runs the commands of `service` in `directory`, through `server` unless it is None."""

    def __init__(self, service, location, server, directory):
        self.service, self.location, self.server, self.directory = service, location, server, directory
        self.ms_by_title = {}

    def run_command(self, title, other_arguments="", **options):
        """Run `title` up to its first comma, followed by `other_arguments`, and return its stdout."""
        command, comma, note = title.partition(", ")
        arguments = shlex.split(f"{command} {other_arguments}")
        uses_server = self.server and arguments[0] != "load"  # a load always opens the store
        connection_options = ("--server", self.server.address) if uses_server else ("--store", self.location)
        result = run_tracegrid(self.service, *arguments, *connection_options, cwd=self.directory, **options)
        if uses_server or not self.server:
            seconds = result.wall_seconds if self.location.startswith("sqlite:") else result.cpu_seconds
            self.ms_by_title[f"`{command}`{comma}{note}"] = round(1000 * seconds)
        return result.stdout


def run_component_commands(timer, size):
    run_command, rows = timer.run_command, make_vehicle(size.module_count, size.cells_per_module)
    vehicle_id, module_id, cell_id = (get_ids_by_type(rows, name)[0] for name in ("vehicle", "module", "cell"))
    new_module_id, *new_ids = (generate_id("component") for _ in range(size.cells_per_module + 1))
    (timer.directory / "ids.txt").write_text("\n".join(new_ids))
    write_parts_list(timer.directory / "a.csv", (row | {"lots": ["L"] * (row["type"] == "cell")} for row in rows))
    write_parts_list(timer.directory / "b.csv", (row | {"attributes": {"grade": "B"}} for row in rows[: len(new_ids)]))

    run_command("import", "a.csv", expected_output=f"{len(rows):,} created")
    run_command("import --update, a module", "b.csv", expected_output=f"{len(new_ids):,} updated")
    run_command("show", cell_id)
    run_command("lineage", cell_id)
    run_command("children", module_id)
    run_command("tree", vehicle_id)
    run_command("history --recursive", vehicle_id)
    run_command("check-shipment", f"{vehicle_id} --require module cell {size.cells_per_module}")
    run_command("search", "--where made_on=2026-11-01..2026-11-30", expected_output=cell_id)
    run_command("recall", "--lot L", expected_output=vehicle_id)
    run_command("lots, of a vehicle", vehicle_id)
    run_command("export", "-o export.csv")
    run_command("check")
    hold_id = run_command("hold", f"--within {module_id} --reason swelling").strip()
    run_command("holds, all open", expected_output=hold_id)
    run_command("holds, of a vehicle", vehicle_id, expected_output=hold_id)
    run_command("release", hold_id)
    run_command("create", f"{new_module_id} {' '.join(new_ids)} --type cell")
    run_command("update", "--ids-from ids.txt --set grade=C")
    run_command("lot", "M --ids-from ids.txt --made-from L")
    run_command("assemble", f"{new_module_id} --ids-from ids.txt")
    run_command("remove", new_ids[0])
    run_command("replace", f"{cell_id} {new_ids[0]}")


def run_weather_commands(timer, size):
    def write_file(name, first_hour, values):
        axis = np.arange(values.shape[1]) * STEP_DEGREES
        write_netcdf(timer.directory / name, axis, axis, first_hour, t2m=values)

    run_command, values = timer.run_command, make_temperatures(size.hour_count, size.grid_size, size.grid_size)
    write_file("old.nc", "2019-01-01T00", values[:-24])
    write_file("new.nc", "2019-01-01T00", values)
    write_file("long.nc", "1991-01-01T00", make_temperatures(THIRTY_YEAR_HOURS + 24, *[size.long_grid_size] * 2))
    for name, grid_size in ("points.csv", size.grid_size), ("long.csv", size.long_grid_size):
        points = np.array(list(np.ndindex(grid_size, grid_size))) * STEP_DEGREES
        np.savetxt(timer.directory / name, points, "%g", ",", header="latitude,longitude", comments="")

    run_command("load", "old.nc")
    run_command("load --update, one new day", "new.nc")
    run_command("load --update, nothing new", "new.nc")
    run_command("load, 30 years", "long.nc --dataset long")
    run_command("datasets", expected_output="long")
    run_command("get, one point's day", "0 0 --from 2019-01-10 --to 2019-01-10")
    run_command("get --by day --tz auto", "--points points.csv --format csv")
    run_command("get --format csv, 30 years by hour", "--points long.csv --dataset long")
    run_command("get --format parquet, by hour", "--points points.csv -o points.parquet")
    run_command("get --area", "90,0,0,90 --by day")
    run_command("normals --by day", "--points long.csv --dataset long")
    run_command("plot", "0 0")
    run_command("map", "--from 2019-01")
