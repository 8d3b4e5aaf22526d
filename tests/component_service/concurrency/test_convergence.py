"""True histories, shuffled and duplicated, on two servers with store faults, against a plain sort of the messages.

Set RACE_SEEDS=100:2000 to run that range of seeds instead of the default.
"""

import asyncio
import random
from contextlib import suppress

import pytest

from common.errors import FailedPrecondition, NotFound, Unavailable
from component_service.commands import builder, components, links, revisions
from component_service.commands.hold_interlock import validate_not_held
from component_service.storage import versions
from tests.component_service.concurrency.cluster import BASE_TIME, DirectServer, make_timestamp, to_timestamp
from tests.component_service.concurrency.invariants import assert_store_consistent
from tests.component_service.concurrency.simulation import (
    DEFAULT_FAULT_RATES,
    ConsistencyViolation,
    Simulation,
    get_seeds,
)
from tests.component_service.concurrency.true_history import (
    IDS,
    Message,
    compute_state_at,
    generate_history,
    insert_wrong_scans,
)
from tests.support.faulty_store import FaultRates, FaultyStore
from tests.support.memory_store import MemoryStore

MESSAGE_COUNT = 40
STATION_COUNT = 3
DUPLICATE_FRACTION = 0.25
MAX_GUARD_SEEDS = 30


def require_equal(description, actual, expected):
    if actual != expected:
        raise ConsistencyViolation(f"{description} is {actual}, but the sorted messages give {expected}")


async def deliver_messages(generator, servers, messages):
    """Send `messages` in random order, some twice. Resend the rejected ones until a round accepts none."""
    pending = list(enumerate(messages))
    pending += generator.sample(pending, int(DUPLICATE_FRACTION * len(pending)))

    async def run_station(queue, rejected):
        for index, message in queue:
            try:
                while True:
                    with suppress(Unavailable):
                        await generator.choice(servers).call_rpc(message.rpc_name, **message.get_request_fields(index))
                        break
            except FailedPrecondition, NotFound:
                rejected.append((index, message))

    while pending:
        generator.shuffle(pending)
        queue, rejected = iter(pending), []
        await asyncio.gather(*[run_station(queue, rejected) for _ in range(STATION_COUNT)])
        if len(rejected) == len(pending):
            raise ConsistencyViolation(f"these messages are never accepted: {rejected}")
        pending = rejected


async def verify_state_at(server, messages, time, as_of):
    state = compute_state_at(messages, time)
    for id in IDS:
        component = (await server.call_rpc("GetComponent", id=id, with_path=True, as_of=as_of)).component
        actual = (component.parent_id, component.slot), component.path[:-1], (component.type, component.attributes)
        require_equal(
            f"{id} at {time}", actual, (state.get_position(id), state.get_ancestor_ids(id), state.get_values(id))
        )
        if not component.parent_id:
            responses = await server.call_rpc("GetSubtree", id=id, as_of=as_of)
            actual = {row.id: (row.parent_id, row.slot, row.type) for response in responses for row in response.parts}
            descendant_ids = [other_id for other_id in IDS if id in state.get_ancestor_ids(other_id)]
            expected = {other: (*state.get_position(other), state.get_values(other)[0]) for other in descendant_ids}
            require_equal(f"the subtree of {id} at {time}", actual, expected)


async def run_history(seed, fault_rates=DEFAULT_FAULT_RATES):
    generator = random.Random(seed)
    messages = generate_history(generator, MESSAGE_COUNT)
    creations = [Message("CreateComponents", BASE_TIME, {"components": [{"id": id}]}) for id in IDS]
    store = FaultyStore(MemoryStore(), fault_rates, seed)
    servers = [DirectServer(store), DirectServer(store)]
    await deliver_messages(generator, servers, creations + insert_wrong_scans(generator, messages, seed % 3))
    store.fault_rates = FaultRates()
    await store.drain_commits()

    in_order_server = DirectServer(FaultyStore(MemoryStore()))
    for index, message in enumerate(creations + messages):
        await in_order_server.call_rpc(message.rpc_name, **message.get_request_fields(index))
    server = generator.choice(servers)
    for time in sorted({message.time for message in messages}):
        await verify_state_at(server, messages, time, to_timestamp(time))
    await verify_state_at(server, messages, messages[-1].time, None)
    require_equal(
        "the recall", await server.call_rpc("Recall", ids=IDS), await in_order_server.call_rpc("Recall", ids=IDS)
    )
    for id in IDS:
        events = (await server.call_rpc("ListHistory", id=id)).events
        require_equal(f"the inferred ends of {id}", [event for event in events if event.inferred], [])
    return store, server


@pytest.mark.parametrize("seed", get_seeds(20))
async def test_any_delivery_order_converges(seed, force_slot_index):
    if seed % 3 == 1:
        force_slot_index(seed)
    store, server = await run_history(seed)
    await server.run_reindex_tasks()
    await assert_store_consistent(store, server)


def ignore_kept_scans(_, component, time):
    return time >= component.since


def put_first_scans_only(original):
    """Discard a repeated attach instead of keeping it."""

    def attach_component(transaction, id, parent_id, slot, occurred_at):
        component = transaction.get_component(id)
        if (component.parent_id, component.slot) != (parent_id, slot) or occurred_at < component.since:
            original(transaction, id, parent_id, slot, occurred_at)

    return attach_component


DISABLED_GUARDS = {
    "in-order test": (links, "_follows_last_scan", ignore_kept_scans),
    "repeated scan": (components, "attach_component", put_first_scans_only(links.attach_component)),
    "inferred end in a slot": (revisions.Revision, "_get_next_occupant_time", lambda *_: 10**18),
    "slot of a replacement": (revisions.Revision, "_update_replacement", lambda *_: None),
    "superseded update": (components, "exclude_superseded", lambda update, *_: update),
    "past attributes": (versions, "may_have_updates_after", lambda *_: False),
}


@pytest.mark.parametrize("guard_name", DISABLED_GUARDS)
async def test_detects_disabled_guard(monkeypatch, guard_name):
    async def run_histories():
        for seed in range(MAX_GUARD_SEEDS):
            await run_history(seed, FaultRates())

    monkeypatch.setattr(*DISABLED_GUARDS[guard_name])
    with pytest.raises(ConsistencyViolation):
        await run_histories()


DISABLED_INTERLOCKS = {
    "slot interval": (revisions, "validate_slot", lambda *_: None),
    "cycle interval": (revisions, "validate_ancestors", lambda *_: None),
    "hold time": (links, "validate_not_held", lambda transaction, id, _: validate_not_held(transaction, id, None)),
}


@pytest.mark.parametrize("interlock_name", DISABLED_INTERLOCKS)
async def test_model_detects_disabled_interlock(monkeypatch, interlock_name):
    """A true history never needs an interlock, so these run the simulation, whose writes can be false."""

    async def run_simulations():
        for seed in range(MAX_GUARD_SEEDS):
            await Simulation(seed, FaultRates()).run(writes_per_writer=150, writer_count=1, reader_count=0)

    monkeypatch.setattr(*DISABLED_INTERLOCKS[interlock_name])
    with pytest.raises(ConsistencyViolation):
        await run_simulations()


@pytest.mark.parametrize("is_guarded", [True, False])
async def test_concurrent_late_links_cannot_form_past_cycle(
    store, server_a, server_b, start_task, monkeypatch, is_guarded
):
    """The two links are in different current trees, so only the guards on former ancestors make them conflict."""
    if not is_guarded:
        monkeypatch.setattr(builder, "MAX_GUARDS", 0)
    await server_a.create_components("A", "A/D", "C", "C/B", occurred_at=make_timestamp(1))
    for id in ("B", "D"):
        await server_a.remove_component(id, occurred_at=make_timestamp(5))
    barrier = store.pause_request("transact_write")
    delayed_task = await start_task(server_a.attach_component("A", "B", occurred_at=make_timestamp(2)))
    await server_b.attach_component("C", "D", occurred_at=make_timestamp(2))
    barrier.release()
    (result,) = await asyncio.gather(delayed_task, return_exceptions=True)
    assert isinstance(result, FailedPrecondition) == is_guarded
