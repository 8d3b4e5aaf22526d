"""The slot index on both backends."""

from component_service.domain.ledger_keys import make_slot_checkpoint_key
from component_service.domain.records import LEDGER
from component_service.storage import slot_index
from tests.component_service.api.helpers import make_components, on_both_stores
from tests.support.assertions import assert_rpc_error


@on_both_stores
async def test_indexed_slot_is_exclusive(store, client, monkeypatch):
    monkeypatch.setattr(slot_index, "MAX_UNINDEXED_ENTRIES", 0)
    monkeypatch.setattr(slot_index, "MAX_TAIL_ENTRIES", 1)
    await client.create(make_components("RACK", "C1", "C2"))
    await client.assemble("RACK", {"C1": "a#1"})
    for _ in ("from the tail", "from the index"):
        with assert_rpc_error("FAILED_PRECONDITION", "occupied by 'C1'"):
            await client.assemble("RACK", {"C2": "a#1"})
    await client.remove("C1")
    await client.assemble("RACK", {"C2": "a#1"})
    assert (await store.get(LEDGER, make_slot_checkpoint_key("RACK"))).clock == 2
