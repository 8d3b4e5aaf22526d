"""Runs a function in a child process with a CPU time limit, because a corrupt header can make HDF5 loop or crash.

The child is reused for all files. It is a plain subprocess, since a Dask worker cannot start a `multiprocessing` one.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import cast

from common.errors import TracegridError
from weather_service.ingest.readers.source import Source

HEADER_CPU_TIMEOUT_SECONDS = 10.0

_CHILD_LOCK = threading.Lock()


def run_isolated[R](function: Callable[[Source], R], source: Source) -> R:
    with _CHILD_LOCK:
        child = _start_child()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            child.stdin.write(pickle.dumps((function, source, HEADER_CPU_TIMEOUT_SECONDS)))
            child.stdin.flush()
            result = pickle.load(child.stdout)
        except BaseException as error:
            _start_child.cache_clear()
            _stop_child(child)
            if not isinstance(error, EOFError | pickle.UnpicklingError | BrokenPipeError):
                raise
            if child.returncode == -signal.SIGPROF:
                cause = f"its header is still being read after {HEADER_CPU_TIMEOUT_SECONDS:g} s of CPU time"
                raise source.make_error(f"is corrupt, as {cause}: download it again") from None
            raise source.make_error("is corrupt, and crashes its reader: download it again") from None
    if isinstance(result, TracegridError):
        raise result
    return cast(R, result)


@cache
def _start_child() -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # only the parent handles Ctrl-C
    )
    atexit.register(_stop_child, child)
    return child


def _stop_child(child: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


def _serve_parent() -> None:
    """Run calls until the parent exits. The default action of SIGPROF ends the process, even inside a C library."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's output must not corrupt a response
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, source, timeout_seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
            try:
                result = function(source)
            except TracegridError as error:
                result = error
            signal.setitimer(signal.ITIMER_PROF, 0)
            pickle.dump(result, responses)
            responses.flush()


if __name__ == "__main__":
    _serve_parent()
