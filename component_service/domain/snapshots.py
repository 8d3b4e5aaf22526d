"""The stored format of a snapshot, which is the compressed GetSubtree or ListChildren response of one component.

The first is a function of the subtree's links, types and slots, which `tree_checksum` covers. The second is a function
of the children's records, whose clocks `child_checksum` covers. A snapshot is therefore valid exactly while its
`checksum` equals the component's, and no write has to invalidate it.

An entry's body is a digest, followed by a MessagePack `Snapshot`. The digest is seeded by the entry's subject.
"""

from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct, field
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from component_service.domain.ledger_keys import EntryKind, make_snapshot_key
from component_service.domain.records import ComponentRecord, LedgerEntry

DIGEST_BYTES = 8
COMPRESSION_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,  # with random ids, the higher levels are slower and no smaller
    zstd.CompressionParameter.window_log: 15,  # rows repeat their neighbours, and each read allocates the window
}
MAX_MERGED_MESSAGE_BYTES = 512 * 1024


class SnapshotKind(NamedTuple):
    entry_kind: EntryKind
    get_checksum: Callable[[ComponentRecord], int]
    max_compressed_bytes: int


# An item has at most 400,000 bytes.
SUBTREE = SnapshotKind(EntryKind.SUBTREE_SNAPSHOT, attrgetter("tree_checksum"), max_compressed_bytes=390_000)
# Any write to the subtree makes it stale, and a stale one is still read, so it is limited to one read unit.
CHILDREN = SnapshotKind(EntryKind.CHILDREN_SNAPSHOT, attrgetter("child_checksum"), max_compressed_bytes=7500)
SNAPSHOT_KINDS = SUBTREE, CHILDREN


class Snapshot(Struct, frozen=True, gc=False):
    checksum: int = field(name="checksum")
    generation: int = field(name="generation")
    """The number of snapshots of this kind that the component has had, including this one."""
    frames: list[bytes] = field(name="frames")
    """A Zstandard frame for each message. It is empty if they are too large, to prevent more attempts."""

    def is_current(self, root: ComponentRecord, kind: SnapshotKind) -> bool:
        return self.checksum == kind.get_checksum(root)

    def iter_messages(self) -> Iterator[bytes]:
        return map(zstd.decompress, self.frames)


_decode_payload = msgspec.msgpack.Decoder(Snapshot).decode


def compress_messages(messages: Iterable[bytes], kind: SnapshotKind) -> list[bytes]:
    """Return the `frames` of serialized `messages`. Concatenating such messages merges them."""
    merged_messages: list[bytes] = []
    for message in messages:
        if merged_messages and len(merged_messages[-1]) + len(message) <= MAX_MERGED_MESSAGE_BYTES:
            merged_messages[-1] += message
        else:
            merged_messages.append(message)
    frames = [zstd.compress(message, options=COMPRESSION_OPTIONS) for message in merged_messages]
    return frames if sum(map(len, frames)) <= kind.max_compressed_bytes else []


def encode_snapshot(root: ComponentRecord, kind: SnapshotKind, snapshot: Snapshot) -> LedgerEntry:
    subject, key = make_snapshot_key(root.id, kind.entry_kind)
    payload = msgspec.msgpack.encode(snapshot)
    return LedgerEntry(subject, key, root.clock, _compute_digest(subject, payload) + payload)


def decode_snapshot(entry: LedgerEntry) -> Snapshot | None:
    """Return None if `entry` is corrupt."""
    payload = memoryview(entry.body)[DIGEST_BYTES:]
    return _decode_payload(payload) if entry.body[:DIGEST_BYTES] == _compute_digest(entry.subject, payload) else None


def is_corrupt(entry: LedgerEntry) -> bool:
    return decode_snapshot(entry) is None


def _compute_digest(subject: str, payload: bytes | memoryview) -> bytes:
    return xxh3_64_digest(payload, seed=xxh3_64_intdigest(subject.encode()))
