"""Runs the benchmark suites in about 20 minutes on two cores, and prints their results as Markdown."""

import argparse
import compileall
import os
import platform
import resource
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.tables import print_table

SUITES = (
    "baseline_comparison",
    "postgres_comparison",
    "zarr_comparison",
    "latency",
    "capacity_cost",
    "component_calls",
    "weather_calls",
    "commands",
    "component_import",
    "component_scale",
    "component_holds",
    "component_memory",
    "weather_loading",
    "weather_cluster",
    "soak",
)


def get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_suite(name, quick):
    """Run a suite in its own process, so that a crash affects no other. Return (succeeded, wall s, CPU s)."""
    print(f"\n## {name}\n", flush=True)
    script = f"import benchmarks.{name} as suite; print(suite.__doc__.strip()); suite.main({quick})"
    # A setting such as TRACEGRID_SERVER would send the commands to the user's own server.
    env = {key: value for key, value in os.environ.items() if not key.startswith("TRACEGRID_") or "TEST_DATA" in key}
    start_time, start_cpu_seconds = time.monotonic(), get_children_cpu_seconds()
    exit_code = subprocess.run([sys.executable, "-u", "-c", script], env=env).returncode
    return exit_code == 0, time.monotonic() - start_time, get_children_cpu_seconds() - start_cpu_seconds


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"Any of {', '.join(SUITES)}.")
    parser.add_argument("--quick", action="store_true", help="Use smaller inputs and fewer repetitions.")
    arguments = parser.parse_args()
    print(f"{platform.machine()}, {os.process_cpu_count()} cores, Python {platform.python_version()}")
    # An installed package has bytecode. Without it, each command would compile its modules first.
    for package_file in Path(__file__).parent.parent.glob("*/__init__.py"):
        compileall.compile_dir(package_file.parent, quiet=1)
    results = {name: run_suite(name, arguments.quick) for name in arguments.suites or SUITES}
    print("\n## Run times")
    rows = [[name, "ok" if succeeded else "FAILED", *seconds] for name, (succeeded, *seconds) in results.items()]
    rows.append(["total", "", sum(row[2] for row in rows), sum(row[3] for row in rows)])
    print_table(["suite", "status", "wall s", "CPU s"], rows)
    if failed_names := [name for name, (succeeded, *_) in results.items() if not succeeded]:
        sys.exit(f"\nFailed suites: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
