"""Random concurrent writes and reads on two servers, verified against the model.

Set RACE_SEEDS=100:2000 to run that range of seeds instead of the default.
"""

import types
from contextlib import suppress

import pytest

from common.errors import NotFound, Unavailable
from component_service.domain.snapshots import CHILDREN, SUBTREE, Snapshot
from component_service.queries import children, subtree
from component_service.storage import ledger
from tests.component_service.concurrency import cluster
from tests.component_service.concurrency.invariants import assert_store_consistent
from tests.component_service.concurrency.simulation import ConsistencyViolation, Simulation, get_seeds


async def run_with_snapshots(simulation):
    """Run `simulation` while each server reads subtrees and children, and writes snapshots before they are due."""

    async def write_snapshots(server):
        while True:
            await cluster.run_pending_tasks(simulation.random.randrange(200))
            with suppress(Unavailable, NotFound):
                await server.get_subtree_ids(simulation.sample_id())
                await server.get_child_ids(simulation.sample_id())
                await server.servicer.snapshot_writer.flush()

    await simulation.run(background_coroutines=map(write_snapshots, simulation.servers))


@pytest.mark.parametrize("seed", get_seeds(60))
async def test_responses_match_model(seed, monkeypatch, force_slot_index):
    if seed % 3 == 0:  # Use the code paths for parents with many children.
        monkeypatch.setattr(ledger, "LINK_CACHE_THRESHOLD", 0)
        monkeypatch.setattr(children, "MAX_INDEXED_CHILDREN", 1)
    if seed % 3 == 1:
        force_slot_index(seed)
    if seed % 2:  # A cached subtree is served without its snapshot.
        monkeypatch.setattr(cluster, "CACHE_BYTES", 0)
    simulation = Simulation(seed)
    await run_with_snapshots(simulation)

    state = simulation.states[-1]
    for id, component in state.components.items():
        expected_hold_ids = {hold_id for hold_id in state.holds if state.hold_applies(id, hold_id)}
        assert component.holds - {"scrap"} == expected_hold_ids, simulation.format_commit_log()
    await assert_store_consistent(simulation.store, simulation.servers[1])
    assert simulation.checked_count > 100


class WildcardChecksum(int):
    """Compares equal to every checksum."""

    def __eq__(self, other):
        return True

    __hash__ = int.__hash__


async def accept_any_checksum(*arguments):
    return True


@pytest.mark.parametrize("query_name", ["SubtreeQuery", "ChildrenQuery"])
async def test_model_detects_disabled_checksum(monkeypatch, query_name):
    if query_name == "SubtreeQuery":
        monkeypatch.setattr(subtree, "_checksum_matches", accept_any_checksum)
    else:
        stub_checksums = types.SimpleNamespace(compute_child_checksum=lambda rows: WildcardChecksum())
        monkeypatch.setattr(children, "checksums", stub_checksums)

    async def run_simulations():
        for seed in range(10):
            await Simulation(seed).run()

    with pytest.raises(ConsistencyViolation, match=f"^({query_name}|HoldsQuery)"):
        await run_simulations()


@pytest.mark.parametrize(("unverified_kind", "query_name"), [(SUBTREE, "SubtreeQuery"), (CHILDREN, "ChildrenQuery")])
async def test_model_detects_stale_snapshot(monkeypatch, unverified_kind, query_name):
    monkeypatch.setattr(cluster, "CACHE_BYTES", 0)
    is_current = Snapshot.is_current
    monkeypatch.setattr(
        Snapshot, "is_current", lambda self, root, kind: kind is unverified_kind or is_current(self, root, kind)
    )

    async def run_simulations():
        for seed in range(10):
            await run_with_snapshots(Simulation(seed))

    with pytest.raises(ConsistencyViolation, match=f"^{query_name}"):
        await run_simulations()
