"""A load's temporary directory for extracted and transposed files, which can total gigabytes."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from common.errors import FailedPrecondition


@contextmanager
def open_scratch_directory(parent: Path | None = None) -> Generator[Path]:
    """Create and lock a temporary directory. Also delete the unlocked ones, which belong to killed loads."""
    prefix = f"tracegrid-load-{socket.gethostname()}-"  # a lock may not be visible from another host
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, _lock_directory(Path(name), blocking=True):
        directory = Path(name).resolve()
        for sibling in directory.parent.glob(f"{prefix}*"):
            with suppress(OSError), _lock_directory(sibling, blocking=False):
                if any(sibling.iterdir()):  # an empty directory may be new and not yet locked
                    shutil.rmtree(sibling)
        yield directory


def require_free_space(directory: Path, required_bytes: int, purpose: str) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise FailedPrecondition(
            f"{purpose} requires {required_bytes / 1e9:,.1f} GB in {directory.parent}, which has"
            f" {free_bytes / 1e9:,.1f} GB free: specify a different directory with --scratch"
        )


@contextmanager
def _lock_directory(directory: Path, *, blocking: bool) -> Generator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
