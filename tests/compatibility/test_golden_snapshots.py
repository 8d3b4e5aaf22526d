"""The stored bytes of a snapshot."""

from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.snapshots import CHILDREN, SUBTREE, Snapshot, decode_snapshot, encode_snapshot
from tracegrid.components.v1.components_pb2 import GetSubtreeResponse

FRAME = bytes.fromhex("28b52ffd2016b100000a140a024331120463656c6c1a035623312201312801")
SNAPSHOT = Snapshot(checksum=2**64 - 1, generation=2, frames=[FRAME])
BODY = (
    bytes.fromhex("c52cfa30b4b6520583a8636865636b73756dcfffffffffffffffffaa67656e65726174696f6e02a66672616d657391c41f")
    + FRAME
)
ENTRY = LedgerEntry("snapshot#V#1", "subtree", 7, BODY)


def test_snapshot_encoding():
    assert encode_snapshot(ComponentRecord("V#1", clock=7), SUBTREE, SNAPSHOT) == ENTRY


def test_children_snapshot_encoding():
    entry = encode_snapshot(ComponentRecord("V#1", clock=7), CHILDREN, SNAPSHOT)
    assert entry == LedgerEntry("snapshot#V#1", "children", 7, BODY)


def test_snapshot_decoding():
    (message,) = decode_snapshot(ENTRY).iter_messages()
    row = {"id": "C1", "type": "cell", "parent_id": "V#1", "slot": "1", "depth": 1}
    assert GetSubtreeResponse.FromString(message) == GetSubtreeResponse(parts=[row])
