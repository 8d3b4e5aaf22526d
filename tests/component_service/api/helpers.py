"""Test data factories for the component API."""

from datetime import UTC, datetime

import pytest

on_both_stores = pytest.mark.parametrize("store_location", ["sqlite", "dynamodb"], indirect=True)

# One vehicle with 2 batteries, 3 modules per battery and 3 cells per module.
REFERENCE_VEHICLE = [
    {"id": "V1", "type": "vehicle"},
    *({"id": f"B1{battery}", "type": "battery", "parent_id": "V1"} for battery in "12"),
    *(
        {"id": f"M1{battery}{module}", "type": "module", "parent_id": f"B1{battery}", "slot": module}
        for battery in "12"
        for module in "123"
    ),
    *(
        {"id": f"C1{battery}{module}{cell}", "type": "cell", "parent_id": f"M1{battery}{module}"}
        for battery in "12"
        for module in "123"
        for cell in "123"
    ),
]


def make_components(*ids, **fields):
    """Return one component per id, all with the same `fields`."""
    return [{"id": id, **fields} for id in ids]


def make_ids(prefix, count):
    return [f"{prefix}{index:05}" for index in range(count)]


def make_chain(*ids):
    """Return components in which each id is the parent of the next."""
    return [{"id": id, "parent_id": parent_id} for id, parent_id in zip(ids, ("", *ids), strict=False)]


def get_ids(components):
    return [component.id for component in components]


def make_time(hour, minute=0):
    """Return a UTC time on 2026-03-02."""
    return datetime(2026, 3, 2, hour, minute, tzinfo=UTC)
