"""Checksums that let a reader verify index rows against a component's record. The hash inputs are a stored format."""

from collections.abc import Iterable
from itertools import zip_longest

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from component_service.domain.links import Link
from component_service.domain.records import ChildRow, ComponentRecord, TreeRow

MODULUS = 2**64


def compute_tree_checksum(links: Iterable[TreeRow | Link | ComponentRecord]) -> int:
    """Return an order-independent checksum of a subtree's structure, types and slots."""
    terms = [f"{link.id}\0{link.parent_id}\0{link.linked_at}\0{link.type}\0{link.slot}".encode() for link in links]
    return sum(map(xxh3_64_intdigest, terms)) % MODULUS


def compute_child_checksum(children: Iterable[ChildRow | ComponentRecord]) -> int:
    """Return an order-independent checksum of ids and clocks. Any write to a child's subtree changes it."""
    return sum([xxh3_64_intdigest(f"{child.id}\0{child.clock}".encode()) for child in children]) % MODULUS


def add_child_aggregates(parent: ComponentRecord, children: list[ComponentRecord]) -> ComponentRecord:
    """Return `parent` with the subtrees of `children` added to its aggregates."""
    return _adjust_aggregates(parent, children, sign=1)


def subtract_child_aggregates(parent: ComponentRecord, children: list[ComponentRecord]) -> ComponentRecord:
    """Return `parent` with the subtrees of `children` subtracted from its aggregates."""
    return _adjust_aggregates(parent, children, sign=-1)


def _adjust_aggregates(parent: ComponentRecord, children: list[ComponentRecord], sign: int) -> ComponentRecord:
    deeper_counts = map(sum, zip_longest(*[child.descendant_counts for child in children], fillvalue=0))
    count_deltas = (len(children), *deeper_counts)
    counts = [count + sign * delta for count, delta in zip_longest(parent.descendant_counts, count_deltas, fillvalue=0)]
    while counts and not counts[-1]:
        counts.pop()
    tree_checksum_delta = compute_tree_checksum(children) + sum(child.tree_checksum for child in children)
    return replace(
        parent,
        tree_checksum=(parent.tree_checksum + sign * tree_checksum_delta) % MODULUS,
        child_checksum=(parent.child_checksum + sign * compute_child_checksum(children)) % MODULUS,
        descendant_counts=tuple(counts),
        subtree_hold_count=parent.subtree_hold_count + sign * sum(child.subtree_hold_count for child in children),
        has_nested_children=parent.has_nested_children or any(child.children_entry_count for child in children),
    )
