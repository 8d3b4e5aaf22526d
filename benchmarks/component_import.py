"""Imports and exports through the CLI on SQLite. The figures include the file reader and the embedded server."""

import tempfile
from pathlib import Path

from benchmarks.processes import run_tracegrid
from benchmarks.sample_data import generate_fleet, write_parts_list
from benchmarks.tables import print_table

LOT_COUNT = 200
UPDATE_INTERVAL_ROWS = 10


def main(quick=False):
    row_count = 10_000 if quick else 100_000
    with tempfile.TemporaryDirectory(prefix="tracegrid-bench-") as directory:
        print_command_results(row_count, dict(run_commands(Path(directory), row_count)))


def print_command_results(row_count, results):
    rows = (
        [title, result.wall_seconds, result.cpu_seconds, round(row_count / result.wall_seconds), round(result.peak_mb)]
        for title, result in results.items()
    )
    print_table([f"{row_count:,} components", "wall s", "CPU s", "components per second", "peak MB"], rows)


def run_commands(directory, row_count):
    def run_command(arguments, expected_output, store="store"):
        store_option = f"--store=sqlite:{directory / store}"
        return run_tracegrid(
            "components", *arguments.split(), store_option, expected_output=expected_output, cwd=directory
        )

    rows = list(generate_fleet(row_count, lambda vehicle_index: [f"lot-{vehicle_index % LOT_COUNT}"]))
    write_parts_list(directory / "lots.csv", rows)
    rows = [row | {"lots": []} for row in rows]
    write_parts_list(directory / "parts.csv", rows)
    for row in (changed_rows := rows[::UPDATE_INTERVAL_ROWS]):
        row["attributes"]["supplier"] = "Another supplier"
    write_parts_list(directory / "changed.csv", rows)

    yield "`import`", run_command("import parts.csv", f"{row_count:,} created")
    yield "`import`, each cell in a lot", run_command("import lots.csv", f"{row_count:,} created", "other-store")
    yield "`import` again", run_command("import parts.csv", f"{row_count:,} already stored")
    yield (
        "`import --update`, a tenth changed",
        run_command("import changed.csv --update", f"{len(changed_rows):,} updated"),
    )
    for extension in "csv", "jsonl", "xlsx":
        yield f"`export` as {extension}", run_command(f"export -o export.{extension}", f"{row_count:,} components")
