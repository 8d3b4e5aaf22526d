"""Prints the hits of a recall."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from google.protobuf.timestamp_pb2 import Timestamp

from tracegrid.components.v1 import components_pb2 as pb
from tracegrid_cli.components.output import format_count, format_path, format_timestamp, print_ids, print_json
from tracegrid_cli.terminal import escape_control_characters, print_table

CSV_HEADER = "id", "root_id", "root_type", "current", "left_at", "path"


@dataclass(slots=True)
class RootSummary:
    """Aggregates the hits of one root. `example_path` is that of the first current hit, or else of the first hit.

    A component can have several hits in one root. It is counted once, and as former only if none of them is current.
    """

    root_type: str
    current_ids: set[str] = field(default_factory=set)
    left_at_by_id: dict[str, int] = field(default_factory=dict)
    """When each component that is no longer in the root last left it, in seconds since the epoch."""
    example_path: str = ""

    def add_hit(self, hit: pb.Hit) -> None:
        if not self.example_path or (hit.current and not self.current_ids):
            self.example_path = format_path(hit.path)
        if hit.current:
            self.current_ids.add(hit.id)
            self.left_at_by_id.pop(hit.id, None)
        elif hit.id not in self.current_ids:
            self.left_at_by_id[hit.id] = max(hit.left_at.seconds, self.left_at_by_id.get(hit.id, hit.left_at.seconds))

    def format_cells(self) -> list[str]:
        last_left_at = format_timestamp(Timestamp(seconds=max(self.left_at_by_id.values(), default=0)))
        counts = f"{len(self.current_ids):,}", f"{len(self.left_at_by_id):,}"
        return [self.root_type, *counts, last_left_at, self.example_path]


def print_hits(hits: Iterable[pb.Hit], ancestor_type: str, output_format: str, outcome: str) -> None:
    """`outcome` describes the components in the summary, such as "recalled"."""
    if output_format == "csv":
        _print_csv(hits)
    elif output_format == "json":
        print_json(hits)
    elif output_format == "roots":
        _print_root_ids(hits, ancestor_type)
    else:
        _print_summary(hits, ancestor_type, outcome)


def _print_root_ids(hits: Iterable[pb.Hit], ancestor_type: str) -> None:
    root_types = {hit.root_id: hit.root_type for hit in hits if hit.current}
    root_ids = sorted(id for id, root_type in root_types.items() if ancestor_type in ("", root_type))
    print_ids(root_ids)
    if omitted_count := len(root_types) - len(root_ids):
        print(f"Omitted {format_count(omitted_count, 'root')} not of type {ancestor_type!r}.", file=sys.stderr)


def _print_summary(hits: Iterable[pb.Hit], ancestor_type: str, outcome: str) -> None:
    summaries: dict[str, RootSummary] = {}
    unattached_ids: set[str] = set()
    for hit in hits:
        if hit.root_id != hit.id or (ancestor_type and hit.root_type == ancestor_type):
            if hit.root_id not in summaries:
                summaries[hit.root_id] = RootSummary(hit.root_type)
            summaries[hit.root_id].add_hit(hit)
        elif hit.current:
            unattached_ids.add(hit.id)

    if summaries:
        ordered = sorted(summaries.items(), key=lambda item: (not item[1].current_ids, item[0]))
        rows = ([root_id, *summary.format_cells()] for root_id, summary in ordered)
        print_table(["root", "type", "now", "formerly", "last left", "for example"], rows, right=[2, 3])
        print()
    current_roots = [summary for summary in summaries.values() if summary.current_ids]
    # A component that moved during the call has two current hits.
    attached_ids = {id for summary in current_roots for id in summary.current_ids}
    type_count = sum(summary.root_type == ancestor_type for summary in current_roots)
    type_note = f" ({type_count:,} of type {escape_control_characters(ancestor_type)})" if ancestor_type else ""
    print(
        f"{format_count(len(attached_ids | unattached_ids), 'component')} {outcome}: "
        f"{len(attached_ids):,} inside {format_count(len(current_roots), 'root')}{type_note}, "
        f"{len(unattached_ids - attached_ids):,} unattached. "
        f"{format_count(len(summaries) - len(current_roots), 'other root')} contained some before."
    )


def _print_csv(hits: Iterable[pb.Hit]) -> None:
    from tracegrid_cli.components.formats.escaping import escape_for_csv
    from tracegrid_cli.components.formats.writer import write_csv

    def format_row(hit: pb.Hit) -> list[str]:
        left_at = hit.left_at.ToJsonString() if hit.HasField("left_at") else ""
        cells = hit.id, hit.root_id, hit.root_type, str(hit.current).lower(), left_at, format_path(hit.path)
        return [cell and escape_for_csv(cell) for cell in cells]

    write_csv(chain([CSV_HEADER], map(format_row, hits)), sys.stdout.buffer)
