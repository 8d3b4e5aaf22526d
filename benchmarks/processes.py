"""Runs a command to completion, and measures its time and memory, including those of its worker processes."""

import subprocess
import sys
from typing import NamedTuple

# A child's peak RSS starts at that of its parent, so this small intermediate process spawns the command.
WRAPPER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start_time} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss}", file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class CommandResult(NamedTuple):
    stdout: str
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float
    """The peak RSS of the largest single process."""


def run_python(*arguments, expected_output="", cwd=None):
    """Raise RuntimeError unless the command succeeds, and its stdout or stderr has `expected_output`."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        [sys.executable, "-S", "-c", WRAPPER_SCRIPT, *command], capture_output=True, text=True, cwd=cwd
    )
    stderr, _, usage_line = result.stderr.rstrip().rpartition("\n")
    if result.returncode or expected_output not in result.stdout + stderr:
        raise RuntimeError(
            f"{command} exited with {result.returncode}, and should print {expected_output!r}:\n"
            f"{result.stdout[-2000:]}{stderr}"
        )
    wall_seconds, cpu_seconds, max_rss = map(float, usage_line.split())
    return CommandResult(result.stdout, wall_seconds, cpu_seconds, max_rss * RSS_UNIT_BYTES / 1e6)


def run_tracegrid(*arguments, **options):
    return run_python("-m", "tracegrid_cli", *arguments, **options)
