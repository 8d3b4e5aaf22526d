"""Prints a tree, with held components marked and long runs of leaves of one type collapsed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.terminal import escape_control_characters

MAX_UNCOLLAPSED_RUN_LENGTH = 6
LEADING_NODE_COUNT = 2  # a collapsed run shows this many nodes, a summary line, and its last node

type TreeNode = pb.Component | pb.SubtreePart


def print_tree(
    root: pb.Component, descendants: Iterable[pb.SubtreePart], holds: Sequence[pb.Hold], *, collapse: bool = True
) -> None:
    children_by_parent: defaultdict[str, list[pb.SubtreePart]] = defaultdict(list)
    for descendant in descendants:
        children_by_parent[descendant.parent_id].append(descendant)
    hold_labels = {id: "[held component inside]" for hold in holds for id in hold.path} | _format_hold_labels(holds)

    def format_node(node: TreeNode, slot: str) -> str:
        fields = [node.id, node.type, slot and f"slot {slot}", hold_labels.get(node.id)]
        return escape_control_characters("  ".join(filter(None, fields)))

    def is_collapsible(node: TreeNode) -> bool:
        return node.id not in children_by_parent and node.id not in hold_labels

    def iterate_entries(parent_id: str) -> Iterator[pb.SubtreePart | str]:
        """Yield the children to print, and a summary line for the omitted ones of each collapsed run."""
        runs = groupby(children_by_parent[parent_id], lambda node: (node.type, is_collapsible(node)))
        for (component_type, collapsible), group in runs:
            run = list(group)
            if collapse and collapsible and len(run) > MAX_UNCOLLAPSED_RUN_LENGTH:
                type_suffix = f" of type {escape_control_characters(component_type)}" if component_type else ""
                yield from run[:LEADING_NODE_COUNT]
                yield f"… {len(run) - LEADING_NODE_COUNT - 1:,} more{type_suffix}"
                yield run[-1]
            else:
                yield from run

    def iterate_lines(parent_id: str, indent: str) -> Iterator[str]:
        entries = list(iterate_entries(parent_id))
        for index, entry in enumerate(entries):
            connector, child_indent = ("└── ", "    ") if index == len(entries) - 1 else ("├── ", "│   ")
            yield indent + connector + (entry if isinstance(entry, str) else format_node(entry, entry.slot))
            if not isinstance(entry, str) and entry.id in children_by_parent:
                yield from iterate_lines(entry.id, indent + child_indent)

    print(format_node(root, ""), *iterate_lines(root.id, ""), sep="\n")


def _format_hold_labels(holds: Iterable[pb.Hold]) -> dict[str, str]:
    """Return a mapping from the id of each held component to the labels of its holds."""
    labels_by_id: defaultdict[str, list[str]] = defaultdict(list)
    for hold in holds:
        status = "SCRAP" if hold.scrap else "HELD"
        labels_by_id[hold.id].append(f"[{status}: {hold.reason}]" if hold.reason else f"[{status}]")
    return {id: " ".join(labels) for id, labels in labels_by_id.items()}
