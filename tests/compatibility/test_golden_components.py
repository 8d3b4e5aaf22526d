"""The component service encodes ledger entries, digests, checksums and paths as commit d297bdf did.

A name that ends in `_defaults` sets only the required fields. The others set every field to a non-default value.
"""

import pytest

from component_service.commands.components import (
    AttachComponent,
    CreateComponent,
    RemoveComponent,
    ReplaceComponent,
    UpdateComponent,
)
from component_service.commands.holds import PlaceHold, ReconcileHold, ReleaseHold
from component_service.commands.lots import AddComponentToLot, AddSourceLot, CreateLot
from component_service.commands.writer import compute_request_digest
from component_service.domain import ledger_keys
from component_service.domain.checksums import compute_child_checksum, compute_tree_checksum
from component_service.domain.holds import make_hold_id, make_scrap_hold_id
from component_service.domain.ledger_entries import (
    AuditEntry,
    ChildrenEntry,
    EndedLinkEntry,
    HoldEvent,
    HoldState,
    HoldTask,
    IdList,
    LinkEnd,
    LinkStart,
    LotEvent,
    LotState,
    Receipt,
    UpdateEvent,
    WriteContext,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import EntryKind
from component_service.domain.paths import compute_position
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.migration import FORMAT_1_HOLD_TASKS_SUBJECT
from tests.compatibility import golden

CONTEXT = WriteContext(request_id="r1", principal="line-3", reason="rework", occurred_at=1)
DEFAULT_CONTEXT = WriteContext(request_id="r1")
LINK_END = LinkEnd(id="C2", slot="rear", linked_at=3, until=4, void=True)

LEDGER_KEYS = {
    "children": ledger_keys.make_sequenced_key("C#1", ChildrenEntry.kind, 12),
    "ended_link": ledger_keys.make_sequenced_key("C#1", EndedLinkEntry.kind, 12),
    "audit": ledger_keys.make_sequenced_key("C#1", AuditEntry.kind, 12),
    "lot": ledger_keys.make_lot_key("L1"),
    "lot_graph": ledger_keys.make_lot_key(ledger_keys.LOT_GRAPH_ID),
    "lot_components": ledger_keys.make_lot_list_key("L1", EntryKind.COMPONENT_LIST, 34, "r1"),
    "added_sources": ledger_keys.make_lot_list_key("L1", EntryKind.ADDED_SOURCES, 34, "r1"),
    "voided_sources": ledger_keys.make_lot_list_key("L1", EntryKind.VOIDED_SOURCES, 34, "r1"),
    "derived_lot": ledger_keys.make_derived_lot_key("L0", "L1"),
    "hold": ledger_keys.make_hold_key("H1"),
    "hold_list": ledger_keys.make_hold_list_key("H1", 12),
    "hold_task": (FORMAT_1_HOLD_TASKS_SUBJECT, ledger_keys.make_hold_task_key(34, "r1")[1]),
    "receipt": ledger_keys.make_receipt_key("r1"),
    "reindex_task": ledger_keys.make_reindex_task_key("C1", 4),
}

LEDGER_BODIES = {
    "children": ChildrenEntry(
        context=CONTEXT,
        attached=[LinkStart(id="C1", type="cell", slot="front", since=2)],
        detached=[LINK_END],
        type_changes={"C3": "module"},
    ),
    "children_defaults": ChildrenEntry(context=DEFAULT_CONTEXT),
    "ended_link": EndedLinkEntry(
        context=CONTEXT, parent_id="M1", attach_entry_number=5, since=2, end=LINK_END, new_id="C1"
    ),
    "ended_link_defaults": EndedLinkEntry(
        context=DEFAULT_CONTEXT, parent_id="M1", attach_entry_number=5, since=2, end=LINK_END
    ),
    "audit": AuditEntry(
        context=CONTEXT,
        events=[
            UpdateEvent(types=("cell", "module"), before={"grade": "B"}, after={"grade": "A"}),
            LotEvent(lot_id="L1", void=True),
            HoldEvent(hold_id="H1", reason="moisture", lot_id="L1", scrap=True, removed=True),
        ],
    ),
    "audit_event_defaults": AuditEntry(
        context=DEFAULT_CONTEXT,
        events=[UpdateEvent(), LotEvent(lot_id="L1"), HoldEvent(hold_id="H1", reason="moisture")],
    ),
    "audit_defaults": AuditEntry(context=DEFAULT_CONTEXT),
    "id_list": IdList(context=CONTEXT, ids=["C1"]),
    "id_list_defaults": IdList(context=DEFAULT_CONTEXT),
    "lot": LotState(source_ids=["L0"], holds=["H1"], last_source_request_id="r0"),
    "lot_defaults": LotState(),
    "hold": HoldState(
        context=CONTEXT, placed_at=2, lot_id="L1", scrap=True, list_count=3, release_context=WriteContext("r2")
    ),
    "hold_defaults": HoldState(context=DEFAULT_CONTEXT, placed_at=2),
    "receipt": Receipt(
        digest=b"digest",
        clock=1,
        committed_count=2,
        results=["M1"],
        hold_task_clocks=[3],
        component_ids=["C1"],
        entry_keys=[("lot#L1", "head")],
    ),
    "receipt_defaults": Receipt(digest=b"digest"),
    "hold_task": HoldTask(
        context=CONTEXT,
        receipt_id="w1",
        hold_ids={"H1"},
        hold_lot_ids={"L1"},
        component_ids={"C1"},
        component_lot_ids={"L2"},
        include_listed_components=True,
        lots_changed=True,
    ),
    "hold_task_defaults": HoldTask(context=DEFAULT_CONTEXT, receipt_id="w1"),
}

UNSORTED_ATTRIBUTES = {"grade": "A", "batch": "é"}

CHANGES = {
    "create": CreateComponent(
        id="C1", type="cell", parent_id="M1", slot="front", attributes=UNSORTED_ATTRIBUTES, lots=("L1",), occurred_at=2
    ),
    "update": UpdateComponent(id="C1", type="cell", set=UNSORTED_ATTRIBUTES, unset=("note",), etag="2"),
    "attach": AttachComponent(id="C1", parent_id="M1", slot="front"),
    "remove": RemoveComponent(id="C1", parent_id="M1", void=True, scrap=True),
    "replace": ReplaceComponent(old_id="C1", new_id="C2", void=True, scrap=True),
    "add_to_lot": AddComponentToLot(id="C1", lot_id="L1", void=True),
    "add_source_lot": AddSourceLot(lot_id="L1", source_id="L0", void=True),
    "create_lot": CreateLot(lot_id="L1"),
    "place_hold": PlaceHold(hold_id="H1", lot_id="L1", ids=("C1",)),
    "release_hold": ReleaseHold(hold_id="H1"),
    "reconcile_hold": ReconcileHold(id="C1", hold_id="H1"),
}

DEFAULT_CHANGES = {
    "create_defaults": CreateComponent(id="C1"),
    "update_defaults": UpdateComponent(id="C1"),
    "attach_defaults": AttachComponent(id="C1", parent_id="M1"),
    "remove_defaults": RemoveComponent(id="C1"),
    "replace_defaults": ReplaceComponent(old_id="C1", new_id="C2"),
    "add_to_lot_defaults": AddComponentToLot(id="C1", lot_id="L1"),
    "add_source_lot_defaults": AddSourceLot(lot_id="L1", source_id="L0"),
    "create_lot_defaults": CreateLot(lot_id="L1"),
    "place_hold_defaults": PlaceHold(hold_id="H1"),
    "release_hold_defaults": ReleaseHold(hold_id="H1"),
    "reconcile_hold_defaults": ReconcileHold(id="C1", hold_id="H1"),
}

REQUESTS = {
    **{name: (CONTEXT, [change]) for name, change in CHANGES.items()},
    **{name: (DEFAULT_CONTEXT, [change]) for name, change in DEFAULT_CHANGES.items()},
    "all_changes": (CONTEXT, list(CHANGES.values())),
}

ROOT = ComponentRecord(id="V|1", linked_at=7)
CELL = ComponentRecord(id="C1", type="cell", parent_id="M1", slot="front", linked_at=5, clock=10)


@pytest.mark.parametrize("name", golden.LEDGER_KEYS)
def test_ledger_key(name):
    assert LEDGER_KEYS[name] == golden.LEDGER_KEYS[name]


@pytest.mark.parametrize("name", golden.LEDGER_BODIES)
def test_ledger_body_encoding(name):
    assert encode_entry(("subject", "key"), 1, LEDGER_BODIES[name]).body == golden.LEDGER_BODIES[name]


@pytest.mark.parametrize("name", golden.LEDGER_BODIES)
def test_ledger_body_decoding(name):
    expected = LEDGER_BODIES[name]
    assert decode_entry(LedgerEntry("subject", "key", 1, golden.LEDGER_BODIES[name]), type(expected)) == expected


@pytest.mark.parametrize("name", golden.REQUEST_DIGESTS)
def test_request_digest(name):
    assert compute_request_digest(*REQUESTS[name]).hex() == golden.REQUEST_DIGESTS[name]


def test_hold_ids():
    assert {"request": make_hold_id("r1"), "scrap": make_scrap_hold_id("C1")} == golden.HOLD_IDS


def test_tree_checksum():
    assert compute_tree_checksum([CELL, ROOT]) == golden.CHECKSUMS["tree"]


def test_child_checksum():
    assert compute_child_checksum([CELL, ROOT]) == golden.CHECKSUMS["child"]


def test_index_attributes():
    position = compute_position([ROOT, ComponentRecord(id="M#%é", linked_at=9), CELL])
    attributes = position.get_index_attributes("C1", shard_count=4)
    assert (attributes["graph_id"], attributes["path"], attributes["path_version"]) == golden.INDEX_ATTRIBUTES
