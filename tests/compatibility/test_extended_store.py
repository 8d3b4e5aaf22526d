"""The store `v1-extended`, which commit d297bdf wrote, gives the same responses through the public API.

The tests never inspect stored items, so they also apply after a migration. Never regenerate the store or its calls.

The groups in `calls.jsonl`:

    writes              every write RPC, in order, by the principals `line-3` and `quality`
    interrupted_writes  a CreateComponents request that failed after it committed 3 of its 5 changes
    reads               every read RPC, on components that no pending hold task changes
    pages               each paginated RPC with a page_size of 1, and so its page tokens
    weather_reads       ListDatasets, and daily series

The server's background work was disabled. The store therefore has a pending reindex task for the component `M|#%2`, and
a pending hold task for each write whose request_id starts with `pending-`.

The weather datasets, with the values in `weather_values`:

    grid      `t` in block format 1 and `u10` in block format 2, each with a provisional bitmap; `tp` is cumulative
    point     one cell with an assumed grid step, compact, and all hours provisional
    dropping  a dataset whose drop was interrupted
"""

import numpy as np
import pytest

from tests.compatibility.recorded_calls import assert_responses_match, load_calls, send_request
from tests.compatibility.scenario import (
    COMPONENT_SERVICE,
    WEATHER_SERVICE,
    assert_no_violations,
    get_ids,
    make_time,
    serve_and_connect,
)
from tests.compatibility.stores import EXTENDED_FIXTURE_DIRECTORY
from tests.compatibility.weather_values import HOURLY_RAIN, PROVISIONAL, TEMPERATURE, WIND
from tests.support.assertions import assert_rpc_error
from tracegrid import AsyncComponentClient, AsyncWeatherClient

GRID_POINT = (50.375, 10.5625)


@pytest.fixture
async def component_client(restore_fixture):
    location = restore_fixture(EXTENDED_FIXTURE_DIRECTORY)
    async with serve_and_connect(COMPONENT_SERVICE, location, AsyncComponentClient) as client:
        yield client


@pytest.fixture
async def weather_client(restore_fixture):
    location = restore_fixture(EXTENDED_FIXTURE_DIRECTORY)
    async with serve_and_connect(WEATHER_SERVICE, location, AsyncWeatherClient) as client:
        yield client


async def test_reads_match_release(component_client):
    await assert_responses_match(component_client, "reads")


async def test_page_tokens_match_release(component_client):
    await assert_responses_match(component_client, "pages")


async def test_writes_replay_without_effect(component_client):
    await assert_responses_match(component_client, "writes")
    await assert_responses_match(component_client, "reads")


async def test_reused_request_id_is_rejected(component_client):
    last_call_by_rpc = {call.rpc: call for call in load_calls("writes") if "request_id" in call.request}
    for call in last_call_by_rpc.values():
        different_request = call.request | {"occurred_at": "2026-03-03T00:00:00Z"}
        with assert_rpc_error("INVALID_ARGUMENT", "request_id"):
            await send_request(component_client, call._replace(request=different_request))


async def test_interrupted_write_resumes(component_client):
    assert get_ids(await component_client.children("R0")) == ["R3", "R4"]
    (call,) = load_calls("interrupted_writes")
    await send_request(component_client, call)
    assert get_ids(await component_client.children("R0")) == ["R1", "R2", "R3", "R4"]


async def test_pending_hold_tasks_complete_at_startup(component_client):
    expected_reasons_by_id = {
        "P1": ["source-1 defect"],  # pending-hold placed a hold on the source of its lot
        "P2": ["source-2 defect"],  # pending-membership added it to a lot whose source has a hold
        "P3": ["source-3 defect"],  # pending-source added a source with a hold to its lot
        "P4": [],  # pending-void voided the link from its lot to a source with a hold
        "P5": [],  # pending-release released its hold
    }
    for id, expected_reasons in expected_reasons_by_id.items():
        assert [hold.reason for hold in await component_client.holds(id)] == expected_reasons, id
        assert (await component_client.get(id)).held_below == len(expected_reasons), id


async def test_pending_hold_task_keeps_write_context(component_client):
    event = (await component_client.history("P1"))[-1]
    assert (event.request_id, event.recorded_by) == ("pending-hold", "quality")


async def test_as_of_returns_type_before_stored_update(component_client):
    children = await component_client.children("M1", as_of=make_time(8, 30))
    assert [(child.id, child.type) for child in children] == [("C1", "cell"), ("C2", "cell")]
    assert children[0].attributes.keys() >= {"note"}
    assert "capacity" not in children[0].attributes


async def test_stored_lot_hold_can_be_released(component_client):
    (call,) = [call for call in load_calls("writes") if call.request.get("request_id") == "hold-lot"]
    await component_client.release_hold(call.responses[0]["hold_id"])
    assert [hold.reason for hold in await component_client.holds("V1")] == ["torque", "torque"]


async def test_store_has_no_violations(component_client):
    await assert_no_violations(component_client)


async def test_weather_reads_match_release(weather_client):
    await assert_responses_match(weather_client, "weather_reads")


@pytest.mark.parametrize(("measure", "expected"), [("t", TEMPERATURE), ("u10", WIND)], ids=["format_1", "format_2"])
async def test_block_values_are_exact(weather_client, measure, expected):
    (block,) = await weather_client.months(GRID_POINT, measure, dataset="grid")
    np.testing.assert_array_equal(block.values, expected)


async def test_provisional_bitmap_selects_hours(weather_client):
    (series,) = await weather_client.series(GRID_POINT, "u10", "2019-02-01", "2019-02-28", dataset="grid")
    np.testing.assert_array_equal(series.provisional, PROVISIONAL)


async def test_cumulative_measure_sums_to_daily_total(weather_client):
    (series,) = await weather_client.series(
        GRID_POINT, "tp", "2019-02-10", "2019-02-10", dataset="grid", interval="day", units="native"
    )
    assert series.values.tolist() == [24 * HOURLY_RAIN]


async def test_dataset_being_dropped_is_not_listed(weather_client):
    assert [dataset.name for dataset in await weather_client.datasets()] == ["grid", "point"]
