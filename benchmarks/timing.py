"""Measures the latency and CPU time of calls to servers in other processes."""

import contextlib
import ctypes
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from component_service.storage.snapshots import MIN_DEBOUNCE_SECONDS

ROUND_COUNT = 3
IDLE_INTERVAL_SECONDS = 1.5
MAX_IDLE_CPU_FRACTION = 0.03


class Timing(NamedTuple):
    """The median latency, and the mean CPU times per call."""

    wall_ms: float
    server_cpu_ms: float
    client_cpu_ms: float
    calls_per_second: float


def get_own_cpu_seconds(process):
    """On Linux, read the process's CPU clock, because psutil's times are multiples of 10 ms."""
    clock_id = ctypes.c_int()
    if sys.platform == "linux" and ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock_id)) == 0:
        return time.clock_gettime(clock_id.value)
    return sum(process.cpu_times()[:2])


def get_cpu_seconds(servers):
    """Return the CPU time of `servers` and of their descendant processes, including those that have exited."""
    total_seconds = 0
    for server in servers:
        parent = psutil.Process(server.pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess, OSError):  # it exited after it was listed
                times = process.cpu_times()
                total_seconds += get_own_cpu_seconds(process) + times.children_user + times.children_system
    return total_seconds


def wait_until_idle(servers):
    """Wait until `servers` have finished their background work, which includes the snapshots of changed trees."""
    time.sleep(MIN_DEBOUNCE_SECONDS)
    while True:
        start_cpu_seconds = get_cpu_seconds(servers)
        time.sleep(IDLE_INTERVAL_SECONDS)
        if get_cpu_seconds(servers) - start_cpu_seconds < IDLE_INTERVAL_SECONDS * MAX_IDLE_CPU_FRACTION:
            return


def measure_ms(call, *arguments, **options):
    start_time = time.perf_counter()
    call(*arguments, **options)
    return 1000 * (time.perf_counter() - start_time)


def time_calls(servers, call, *, call_count=1, duration_seconds=0, concurrency=1):
    """Run `call` on each of `concurrency` threads, at least `call_count` times and for at least `duration_seconds`."""

    def measure_latencies(_):
        latencies_ms = [measure_ms(call) for _ in range(call_count)]
        while time.perf_counter() < start_time + duration_seconds:
            latencies_ms.append(measure_ms(call))
        return latencies_ms

    start_server_seconds = get_cpu_seconds(servers)
    start_client_seconds, start_time = time.process_time(), time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        latencies_ms = [latency for batch in pool.map(measure_latencies, range(concurrency)) for latency in batch]
    client_seconds, elapsed_seconds = time.process_time() - start_client_seconds, time.perf_counter() - start_time
    return Timing(
        wall_ms=statistics.median(latencies_ms),
        server_cpu_ms=1000 * (get_cpu_seconds(servers) - start_server_seconds) / len(latencies_ms),
        client_cpu_ms=1000 * client_seconds / len(latencies_ms),
        calls_per_second=len(latencies_ms) / elapsed_seconds,
    )


def compare_cpu_ms(targets, *, include_client=False, **options):
    """Return the least CPU ms per call of each (servers, call) in `targets`. `options` are those of `time_calls`.

    The targets alternate within each round, so that a disturbance of the machine does not favour one of them.
    """
    rounds = [[time_calls(*target, **options) for target in targets] for _ in range(ROUND_COUNT)]
    return [
        min(timing.server_cpu_ms + (timing.client_cpu_ms if include_client else 0) for timing in timings)
        for timings in zip(*rounds, strict=True)
    ]
