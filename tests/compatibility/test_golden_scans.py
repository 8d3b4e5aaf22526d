"""The stored names of scans, link revisions and submitted updates, which format 2 introduced."""

import msgspec
import pytest

from component_service.commands.components import ReplaceComponent
from component_service.commands.writer import compute_request_digest
from component_service.domain.ledger_entries import (
    AuditEntry,
    ChildrenEntry,
    EndedLinkEntry,
    LotEvent,
    Receipt,
    SubmittedUpdate,
    UpdateEvent,
    WriteContext,
    decode_entry,
    encode_entry,
)
from component_service.domain.scans import LinkRevision, Scan, ScanKind

CONTEXT = WriteContext("r1", override_hold=True)
STORED_CONTEXT = {"request_id": "r1", "override_hold": True}
SCANS = [
    Scan(ScanKind.ATTACH, "C1", "M1", time=1, clock=2, slot="a", other_id="C2", attach_entry_number=3, withdrawn=True),
    Scan(ScanKind.ATTACH, "C1", "M1", time=1, clock=2, is_correction=True),
    Scan(ScanKind.ATTACH, "C1", "M1", time=1, clock=2, repeats_until=3, is_ignored=True),
    Scan(ScanKind.DETACH, "C1", "M1", time=1, clock=2),
    Scan(ScanKind.VOID, "C1", "M1", time=1, clock=2),
]
REQUIRED_FIELDS = {"id": "C1", "parent_id": "M1", "time": 1, "clock": 2}
STORED_SCANS = [
    {"kind": "attach", **REQUIRED_FIELDS, "slot": "a", "other_id": "C2", "attach_entry": 3, "withdrawn": True},
    {"kind": "attach", **REQUIRED_FIELDS, "correction": True},
    {"kind": "attach", **REQUIRED_FIELDS, "repeats_until": 3, "ignored": True},
    {"kind": "detach", **REQUIRED_FIELDS},
    {"kind": "void", **REQUIRED_FIELDS},
]
LINKS = [
    LinkRevision(
        id="C1", parent_id="M1", type="cell", slot="a", linked_at=-1, since=4, until=5, void=False, inferred=True
    )
]
STORED_LINKS = [["C1", "M1", "cell", "a", -1, 4, 5, False, True]]
UPDATE = SubmittedUpdate(type="new", set={"a": "2"}, unset=["b"], previous_type="old", previous_attributes={"a": "1"})
STORED_UPDATE = {"type": "new", "set": {"a": "2"}, "unset": ["b"], "previous_type": "old", "previous": {"a": "1"}}

BODIES = {
    "links": (
        EndedLinkEntry(CONTEXT, scans=SCANS, links=LINKS, events=SCANS),
        {"scans": STORED_SCANS, "links": STORED_LINKS, "events": STORED_SCANS},
    ),
    "children": (
        ChildrenEntry(CONTEXT, updated_ids=[], links=LINKS, events=SCANS),
        {"updated": [], "links": STORED_LINKS, "events": STORED_SCANS},
    ),
    "audit": (
        AuditEntry(CONTEXT, [UpdateEvent(submitted=UPDATE), LotEvent("L1", is_ignored=True)]),
        {
            "notes": [
                {"type": "Edited", "submitted": STORED_UPDATE},
                {"type": "Tagged", "lot_id": "L1", "ignored": True},
            ]
        },
    ),
}


@pytest.mark.parametrize("name", BODIES)
def test_ledger_body(name):
    body, expected_fields = BODIES[name]
    entry = encode_entry(("subject", "key"), 1, body)
    assert msgspec.msgpack.decode(entry.body) == {"author": STORED_CONTEXT, **expected_fields}
    assert decode_entry(entry, type(body)) == body


def test_receipt_body():
    entry = encode_entry(("subject", "key"), 1, Receipt(b"", ignored_indexes=[2]))
    assert msgspec.msgpack.decode(entry.body) == {"digest": b"", "ignored": [2]}


def test_request_digest():
    digest = compute_request_digest(CONTEXT, [ReplaceComponent("C1", "C2", parent_id="M1")])
    assert digest.hex() == "1b3fe4aa6b96863627b3302b109e67b6"
