"""Runs a store copy with a fault injected at a progress step."""

import pytest

from common.store.copy import copy_store
from tests.compatibility import scenario

WEATHER_SCHEMA = scenario.WEATHER_SERVICE.schema
COMPONENT_SCHEMA = scenario.COMPONENT_SERVICE.schema
SCHEMAS = WEATHER_SCHEMA, COMPONENT_SCHEMA


class InjectedCrashError(Exception):
    pass


async def run_copy(source, target, *, fault_step=None, inject_fault=None):
    """Copy both services, and call `inject_fault` the first time that the copy reports progress on `fault_step`."""
    is_injected = False

    def on_progress(step, _):
        nonlocal is_injected
        if step == fault_step and not is_injected:
            is_injected = True
            inject_fault()

    return await copy_store(source, target, SCHEMAS, on_progress)


async def run_interrupted_copy(source, target, crash_step):
    """Run a copy that crashes at `crash_step`, and assert that it reached that step."""

    def raise_crash():
        raise InjectedCrashError

    with pytest.raises(InjectedCrashError):
        await run_copy(source, target, fault_step=crash_step, inject_fault=raise_crash)
