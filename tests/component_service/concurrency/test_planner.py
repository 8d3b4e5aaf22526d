"""Within one transaction, each change is planned from the results of the changes before it."""

import pytest

from common.errors import FailedPrecondition
from component_service.commands.components import AttachComponent, CreateComponent, RemoveComponent
from component_service.commands.planner import WriteRequest, plan_transaction
from component_service.commands.read_set import ReadState
from component_service.domain import timestamps
from component_service.domain.ledger_entries import Receipt, WriteContext


async def execute_changes(server, *changes):
    await server.servicer.coordinator.execute_write(WriteContext("request"), changes)


async def test_cycle_through_earlier_attach_is_rejected(server_a):
    await server_a.create_components("P", "M", "C")
    with pytest.raises(FailedPrecondition, match="cycle"):
        await execute_changes(server_a, AttachComponent("C", "M"), AttachComponent("M", "P"), AttachComponent("P", "M"))


async def test_earlier_detach_allows_reversed_link(server_a):
    await server_a.create_components("P", "P/M", "C")
    await execute_changes(server_a, AttachComponent("C", "M"), RemoveComponent("M"), AttachComponent("P", "M"))
    assert await server_a.get_child_ids("M") == ["C", "P"]


@pytest.mark.parametrize("occurred_at", [None, timestamps.MIN_TIME, 5])
def test_new_child_is_planned_like_an_attach(monkeypatch, occurred_at):
    def plan_creations():
        links = [("V", "", ""), ("M", "V", "1"), ("C1", "M", "1"), ("C2", "M", "")]
        changes = [
            CreateComponent(id, "type", parent_id, slot, occurred_at=occurred_at) for id, parent_id, slot in links
        ]
        state = ReadState(dict.fromkeys(change.id for change in changes), set(), {}, {}, {}, {}, {})
        request = WriteRequest("request", WriteContext("request"), shard_count=4, max_item_count=100)
        return plan_transaction(request, state, changes, Receipt(b""), validate_all=True).operations

    monkeypatch.setattr(timestamps, "get_current_time", lambda: 10)
    operations = plan_creations()
    monkeypatch.setattr("component_service.commands.components.try_add_new_child", lambda *_: 0)
    assert operations == plan_creations()
