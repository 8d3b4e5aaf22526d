"""SearchComponents and its filter."""

import asyncio
import random
import re
from datetime import date

import pytest

from common.errors import Unavailable
from component_service.servicer import SERVICE
from tests.component_service.api.helpers import get_ids, make_components, make_ids, on_both_stores
from tests.support.assertions import assert_rpc_error
from tests.support.faulty_store import FaultyStore
from tests.support.memory_store import MemoryStore
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient
from tracegrid.components.v1 import components_pb2 as pb

# Text that is syntax in SQL, in a LIKE pattern, in a DynamoDB expression or in a stored item.
TEXTS = ["Volta", "volta", "Volta ", "", "a.b", "#n0", ":v0", "%", "_", "' OR 1=1 --", "é😀", "\0", "Type", "x" * 40]
NAMES = ["supplier", "a.b", "#n0", "Type", "size[0]", 'length 5"', "a\\b", "two\nlines", "é", "value"]
NUMBERS = {"3.7": 3.7, "-1e-3": -0.001, " 10 ": 10, "9": 9, "+.5": 0.5, "nan": None, "3,7": None, "": None, "1_0": None}
DAYS = {
    "2026-02-28": "2026-02-28",
    "20260301": "2026-03-01",
    "2026-03-01T00:00:00Z": "2026-03-01",
    "2026-03-09 23:59:59.9": "2026-03-09",
    "2026-03-10T00:30:00+02:00": "2026-03-10",
    "2026-02-30": None,
    "03/01/2026": None,
}


def make_random_component(generator, index):
    prefix = generator.choice(["S", "S0", "s", "S-", "S%", "é", ""])
    id = f"{prefix}{index}{generator.choice(['', '', 'b', '-9', '-10'])}"
    attributes = {name: generator.choice(TEXTS) for name in NAMES}
    attributes |= {"volts": generator.choice([*NUMBERS]), "made_on": generator.choice([*DAYS])}
    attributes = {name: value for name, value in attributes.items() if generator.random() < 0.8}
    return {"id": id, "type": generator.choice(["cell", "cel", "", "' OR 1=1 --"]), "attributes": attributes}


def get_padded_id(id):
    """Return text whose order is the natural order of ids."""
    return re.sub(r"[0-9]+", lambda digits: f"\0{int(digits[0]):09}", id)


def make_random_filter(generator, components):
    def choose_range(values, names, key=None):
        ends = list(zip(names, sorted(generator.sample(values, 2), key=key), strict=True))
        return dict(generator.choice([ends, ends[:1], ends[1:]]))

    ids = [component["id"] for component in components]
    conditions = [
        {"name": generator.choice(NAMES), "equals": generator.sample(TEXTS, generator.choice([1, 3, 12]))},
        {"name": "volts", "number_range": choose_range([-1, 0, 0.5, 3.7, 9, 10], ["min", "max"])},
        {"name": "made_on", "date_range": choose_range(["2026-02-28", "2026-03-01", "2026-03-09"], ["first", "last"])},
    ]
    fields = {
        "types": generator.sample(["cell", "", "' OR 1=1 --", "pack"], generator.randint(1, 2)),
        "id_prefix": generator.choice(ids)[: generator.randint(1, 2)],
        "id_range": choose_range(ids, ["first", "last"], get_padded_id),
        "within_id": generator.choice(ids[:3]),
        "attributes": generator.sample(conditions, generator.randint(1, 3)),
    }
    return dict(generator.sample([*fields.items(), ("attributes", fields["attributes"])], generator.randint(1, 3)))


def evaluate_filter(fields, component):
    """Return True, False, or None for an unparsable value."""
    id, padded_id, id_range = component["id"], get_padded_id(component["id"]), fields.get("id_range", {})
    verdicts = [
        component["type"] in fields.get("types", [component["type"]]),
        id.startswith(fields.get("id_prefix", "")),
        get_padded_id(id_range.get("first", id)) <= padded_id <= get_padded_id(id_range.get("last", id)),
        fields.get("within_id", id) in (id, component.get("parent_id")),
    ]
    for condition in fields.get("attributes", ()):
        if (value := component["attributes"].get(condition["name"])) is None:
            return False
        if "equals" in condition:
            verdicts.append(value in condition["equals"])
        elif ends := condition.get("number_range"):
            number = NUMBERS[value]
            verdicts.append(None if number is None else ends.get("min", number) <= number <= ends.get("max", number))
        else:
            day, ends = DAYS[value], condition["date_range"]
            verdicts.append(day and ends.get("first", day) <= day <= ends.get("last", day))
    return False if False in verdicts else None if None in verdicts else True


@on_both_stores
async def test_filter_agrees_with_plain_predicate(client, store_location):
    generator = random.Random(14)
    components = [make_random_component(generator, index) for index in range(1, 41)]
    for component in components[3:]:
        component["parent_id"] = generator.choice(components[:3])["id"]
    await client.create(components)
    verdicts_seen = set()
    for _ in range(300 if store_location.startswith("sqlite") else 40):
        fields = make_random_filter(generator, components)
        verdicts = {component["id"]: evaluate_filter(fields, component) for component in components}
        result = await client.search_components(fields)
        assert sorted(get_ids(result)) == sorted(id for id in verdicts if verdicts[id]), fields
        assert sorted(result.unparsable_ids) == sorted(id for id in verdicts if verdicts[id] is None), fields
        verdicts_seen.update(verdicts.values())
    assert verdicts_seen == {True, False, None}


@pytest.mark.parametrize(
    ("value", "first", "last", "expected"),
    [
        ("2026-03-09T23:30:00-05:00", "2026-03-01", "2026-03-09", "match"),
        ("2026-03-09T23:30:00-05:00", "", "2026-03-09T23:59:59Z", "no match"),
        ("2026-03-09T07:00:00+01:00", "2026-03-09T06:00:00Z", "2026-03-09T06:00:00Z", "match"),
        ("2026-03-09", "2026-03-09T06:00:00Z", "2026-03-09T07:00:00Z", "match"),
        ("2026-03-08", "2026-W10", "2026-W10", "match"),
        ("2026-W10", date(2026, 3, 8), "", "match"),
        ("2026-W10-1", date(2026, 3, 3), "", "no match"),
        ("0001-01-01T00:00:00+14:00", "", "9999-12-31", "match"),
        ("2026-03-01 10:00:00 UTC", "2026-03-01T10:30+01:00", "", "match"),
        ("0001-01-01T00:00:00", "2026-03-01", "", "unparsable"),
        ("20260301-0412", "2026-03-01", "", "unparsable"),
    ],
)
async def test_date_range(client, value, first, last, expected):
    await client.create(make_components("C1", attributes={"made": value}))
    result = await client.search_components(
        {"attributes": [{"name": "made", "date_range": {"first": first, "last": last}}]}
    )
    assert ("match" if result else "unparsable" if result.unparsable_ids else "no match") == expected


@pytest.mark.parametrize(
    ("first", "last", "expected_ids"),
    [
        ("1HG0A9", "01HG00A11", ["01HG0A010", "1HG0A9", "1HG0A9-2"]),
        ("1HG0A9-1", "1HG0A9-3", ["1HG0A9-2"]),
        ("1HG", "1HG0A9", ["1HG0A", "1HG0A9"]),
        ("1HG0A11", "1HG0B", ["1HG0A100", "1HG0AB"]),
    ],
)
async def test_id_range_with_shared_parts(client, first, last, expected_ids):
    ids = ["1HG0A", "1HG0A9", "1HG0A9-2", "01HG0A010", "1HG0A100", "1HG0AB", "1HG01A9", "11HG0A9", "HG0A9"]
    await client.create(make_components(*ids))
    assert sorted(get_ids(await client.search_components({"id_range": {"first": first, "last": last}}))) == expected_ids


async def test_result_has_complete_components(vehicle_client):
    await vehicle_client.record_lot("L1", "M111")
    assert await vehicle_client.search_components({"types": "module", "id_prefix": "M111"}) == [
        await vehicle_client.get("M111")
    ]


async def test_large_result_is_split_into_messages(client):
    ids = make_ids("C", 1200)
    for start in range(0, 1200, 600):
        await client.create(make_components(*ids[start : start + 600], attributes={"curve": "x" * 16_000}))
    assert sorted(get_ids(await client.search_components({"id_prefix": "C"}))) == ids


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "filter is empty"),
        ({"types": ["t"] * 101}, "filter.types takes"),
        ({"id_range": {}}, "filter.id_range needs"),
        ({"id_range": {"first": "S10", "last": "S9"}}, "filter.id_range.first is 'S10'"),
        ({"attributes": [{"name": "a", "equals": "b"}] * 21}, "filter.attributes takes"),
        ({"attributes": [{"equals": "b"}]}, "name is required"),
        ({"attributes": [{"name": "a"}]}, "needs at least one of equals"),
        ({"attributes": [{"name": "a", "equals": ["b"] * 1001}]}, "equals takes"),
        ({"attributes": [{"name": "a", "number_range": {}}]}, "number_range needs"),
        ({"attributes": [{"name": "a", "number_range": {"min": 2, "max": 1}}]}, "number_range.min"),
        ({"attributes": [{"name": "a", "number_range": {"max": float("nan")}}]}, "number_range.min"),
        ({"attributes": [{"name": "a", "date_range": {"last": "1 March"}}]}, "date_range.last must be"),
        ({"attributes": [{"name": "a", "date_range": {"first": "2026-03-02", "last": "2026-03-01"}}]}, "is after"),
    ],
)
async def test_invalid_filter_is_rejected(client, fields, message):
    with assert_rpc_error("INVALID_ARGUMENT", message):
        await client.search_components(fields)
    with assert_rpc_error("INVALID_ARGUMENT", message):
        await client.recall(filter=fields)


async def test_unknown_within_id_is_not_found(client):
    with assert_rpc_error("NOT_FOUND", "'V9'"):
        await client.search_components({"within_id": "V9"})


@pytest.fixture
async def faulty_store_and_client():
    store = FaultyStore(MemoryStore())
    async with serve_in_process(SERVICE, store) as address, AsyncComponentClient(address) as connected_client:
        await connected_client.create(make_components(*make_ids("C", 40)))
        yield store, connected_client


@pytest.mark.parametrize("method_name", ["search_components", "recall"])
async def test_failed_scan_fails_the_call(faulty_store_and_client, method_name):
    store, client = faulty_store_and_client
    for _ in range(10):  # the channel retries UNAVAILABLE
        store.pause_request("scan_page", lambda scan, cursor: cursor is not None).release(Unavailable("store is down"))
    with assert_rpc_error("UNAVAILABLE", "store is down"):
        await getattr(client, method_name)(filter={"id_prefix": "C"})


async def test_cancellation_stops_the_scan(faulty_store_and_client, monkeypatch):
    store, client = faulty_store_and_client
    scan_started, scan_cancelled = asyncio.Event(), asyncio.Event()

    async def block_scan(scan, cursor):
        scan_started.set()
        try:
            await asyncio.Future()
        finally:
            scan_cancelled.set()

    monkeypatch.setattr(store, "scan_page", block_scan)
    call = client.stub.SearchComponents(pb.SearchComponentsRequest(filter={"id_prefix": "C"}))
    await scan_started.wait()
    assert call.cancel()
    await asyncio.wait_for(scan_cancelled.wait(), 10)
