"""The integrity rules for one component. Each reads only related records, and together they verify every tree."""

from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter, itemgetter

from msgspec import Struct
from msgspec.structs import replace

from common.store import Absent, Delete, Equal, Put, Update
from component_service.domain import timestamps
from component_service.domain.checksums import add_child_aggregates
from component_service.domain.ledger_entries import (
    SEQUENCED_ENTRY_TYPES,
    AuditEntry,
    EndedLinkEntry,
    UpdateEvent,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import (
    EntryKind,
    make_component_subject,
    make_reindex_task_key,
    make_sequenced_key,
    make_snapshot_key,
    parse_entry_key,
)
from component_service.domain.links import build_link_history, replay_links
from component_service.domain.lot_events import compute_last_event_times
from component_service.domain.paths import ROOT_PARENT_POSITION
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord, LedgerEntry
from component_service.domain.snapshots import SNAPSHOT_KINDS
from component_service.domain.timestamps import MAX_TIME, MIN_TIME
from component_service.domain.updates import decode_updates, may_have_updates_after
from component_service.integrity.hold_rules import (
    find_component_hold_violations,
    find_lot_membership_violations,
    find_scrap_violations,
)
from component_service.integrity.link_rules import (
    LinkKey,
    ParentLedgerLink,
    find_link_violations,
    has_only_first_link,
    replay_parent_links,
)
from component_service.integrity.repairs import SetAggregates
from component_service.integrity.replica import ComponentSummary, ParentEntryReference, Replica
from component_service.integrity.timeline_rules import find_timeline_violations, has_revisions
from component_service.integrity.violations import REPAIR_CONTEXT, RepairStage, Violation

AGGREGATE_FIELDS = ("tree_checksum", "child_checksum", "descendant_counts", "subtree_hold_count", "has_nested_children")
INDEX_FIELDS = ("path", "graph_id", "path_version")

type _EntriesByKind = dict[EntryKind, dict[int, LedgerEntry]]
"""A component's ledger entries, by kind and sequence number."""

_get_aggregates = attrgetter(*AGGREGATE_FIELDS)
_get_entry_counts = attrgetter(*[entry_type.count_field for entry_type in SEQUENCED_ENTRY_TYPES])
_get_index_fields, _get_index_values = attrgetter(*INDEX_FIELDS), itemgetter(*INDEX_FIELDS)


class _ComponentLedger(Struct, gc=False):
    entries: list[LedgerEntry]
    entries_by_kind: _EntriesByKind
    ended_links: list[EndedLinkEntry]
    audit_entries: list[AuditEntry]


_EMPTY_LEDGER = _ComponentLedger([], {entry_type.kind: {} for entry_type in SEQUENCED_ENTRY_TYPES}, [], [])
_LEAF_AGGREGATES = _get_aggregates(ComponentRecord(""))


def find_component_violations(replica: Replica, summary: ComponentSummary, shard_count: int) -> list[Violation]:
    """Return the violations in RepairStage order. A rule is skipped if it has no input, as most do for a leaf."""
    id, component, subjects = summary.id, summary.record, summary.listing_subjects
    children = replica.list_children(id) if summary.may_have_children else []
    ledger = _read_ledger(replica, id) if summary.may_have_entries else _EMPTY_LEDGER
    if component is None:
        return list(_find_missing_record_violations(replica, summary, children, ledger, shard_count))

    violations: list[Violation] = []
    parent_path = replica.get_ancestor_path(component.parent_id)
    if parent_path.position is None:
        violations += _find_cycle_violations(replica.get_ancestor_path(id).records)
    if children:
        violations += _find_slot_violations(children)
    if ledger.entries or any(_get_entry_counts(component)):
        violations += _find_entry_count_violations(component, ledger.entries_by_kind)
    if ledger.ended_links or not has_only_first_link(component, summary.parent_references):
        violations += _find_all_link_violations(replica, component, summary.parent_references, ledger)
    if children or _get_aggregates(component) != _LEAF_AGGREGATES or component.holds:
        violations += _find_aggregate_violations(component, children)
    if any(isinstance(event, UpdateEvent) for entry in ledger.audit_entries for event in entry.events):
        violations += _find_update_time_violations(component, ledger)
    if summary.may_be_scrapped:
        violations += find_scrap_violations(replica, component)
    if ledger.audit_entries or component.lots:
        violations += find_lot_membership_violations(replica, component, ledger.audit_entries, subjects)
        violations += _find_lot_time_violations(component, ledger)
    if subjects or component.lots or component.holds:
        violations += find_component_hold_violations(replica, component, ledger.audit_entries, subjects)
    if parent_path.position is not None:
        position = parent_path.position.get_child_position(id, component.linked_at)
        expected = position.get_index_attributes(id, shard_count)
        if _get_index_fields(component) != _get_index_values(expected):
            violations += _find_path_violations(replica, component, parent_path.records, expected, shard_count)
    return violations


def record_component_reads(replica: Replica, summary: ComponentSummary) -> None:
    """Add to the read set the items that `summary` was built from."""
    id, read_set = summary.id, replica.read_set
    former_links = replay_links(ComponentRecord(id), _read_ledger(replica, id).ended_links).values()
    read_set.parent_ids.add(id)
    read_set.ledger_component_ids.update(
        [id], [link.parent_id for link in former_links], [item.parent_id for item in summary.parent_references]
    )
    if summary.record and summary.record.parent_id:
        read_set.ledger_component_ids.add(summary.record.parent_id)


def find_snapshot_violations(replica: Replica, id: str) -> Iterator[Violation]:
    """The replica has only the corrupt snapshots. A stale one is normal."""
    for kind in SNAPSHOT_KINDS:
        if entry := replica.get_entry(key := make_snapshot_key(id, kind.entry_kind)):
            repair = Delete(LEDGER, key, Equal("clock", entry.clock))
            yield Violation(RepairStage.PATHS, f"its {kind.entry_kind} snapshot is corrupt", [repair])


def _read_ledger(replica: Replica, id: str) -> _ComponentLedger:
    entries = replica.list_entries(make_component_subject(id))
    ledger = _ComponentLedger(entries, {kind: {} for kind in _EMPTY_LEDGER.entries_by_kind}, [], [])
    for entry in entries:
        key = parse_entry_key(entry)
        if key.entry_kind in ledger.entries_by_kind:
            ledger.entries_by_kind[key.entry_kind][key.sequence_number] = entry
        if key.entry_kind is AuditEntry.kind:
            ledger.audit_entries.append(decode_entry(entry, AuditEntry))
        elif key.entry_kind is EndedLinkEntry.kind:
            ledger.ended_links.append(decode_entry(entry, EndedLinkEntry))
    return ledger


def _find_all_link_violations(
    replica: Replica, component: ComponentRecord, references: list[ParentEntryReference], ledger: _ComponentLedger
) -> Iterator[Violation]:
    parent_links = replay_parent_links(references)
    if not has_revisions(parent_links, ledger.ended_links):
        return find_link_violations(component.id, component, parent_links, ledger.ended_links)
    clocks = [entry.clock for entry in ledger.entries_by_kind[EndedLinkEntry.kind].values()]
    entries = list(zip(clocks, ledger.ended_links, strict=True))
    return find_timeline_violations(component, parent_links, entries, lambda id: bool(replica.get_component(id)))


def _find_missing_record_violations(
    replica: Replica,
    summary: ComponentSummary,
    children: list[ComponentRecord],
    ledger: _ComponentLedger,
    shard_count: int,
) -> Iterator[Violation]:
    id, parent_links = summary.id, replay_parent_links(summary.parent_references)
    if children or ledger.entries or replica.get_entry(make_reindex_task_key(id, shard_count)):
        clocks = [child.clock for child in children] + [entry.clock for entry in ledger.entries]
        placeholder = _build_placeholder_record(id, parent_links, ledger.ended_links, clocks, shard_count)
        message = "its record is missing, and its attributes cannot be recovered"
        yield Violation(RepairStage.TREE, message, [Put(COMPONENTS, placeholder, Absent())])
    else:
        yield from find_link_violations(id, None, parent_links, ledger.ended_links)


def _build_placeholder_record(
    id: str,
    parent_links: dict[LinkKey, ParentLedgerLink],
    ended_links: list[EndedLinkEntry],
    related_clocks: list[int],
    shard_count: int,
) -> ComponentRecord:
    """Reconstruct a missing record from the ledger, without its attributes."""
    clocks = [
        timestamps.get_current_time(),
        *related_clocks,
        *[key.linked_at for key in parent_links if key.linked_at > 0],
    ]
    end_times = [link.until for link in build_link_history(ComponentRecord(id), ended_links) if link.until != MAX_TIME]
    clock, detached_at = max(clocks) + 1, max(end_times, default=MIN_TIME)
    record = ComponentRecord(id, created_at=min(clocks), linked_at=clock, detached_at=detached_at, clock=clock)
    if parent_links:
        last_key = max(parent_links)
        last_link = parent_links[last_key]
        record = replace(record, type=last_link.type)
        if last_link.end is None:
            record = replace(
                record,
                parent_id=last_key.parent_id,
                linked_at=last_key.linked_at,
                slot=last_link.start.slot,
                since=last_link.start.since,
                attach_entry_number=last_link.attach_entry_number,
            )
    return replace(record, **ROOT_PARENT_POSITION.get_child_position(id, 0).get_index_attributes(id, shard_count))


def _find_cycle_violations(ancestor_path: list[ComponentRecord]) -> Iterator[Violation]:
    if ancestor_path[0].parent_id == ancestor_path[-1].id:
        oldest_first = sorted(ancestor_path, key=attrgetter("linked_at"))
        repair = _build_detach_update(oldest_first[0], oldest_first[-1])
        yield Violation(RepairStage.TREE, "its parent links form a cycle", [repair])


def _find_slot_violations(children: list[ComponentRecord]) -> Iterator[Violation]:
    occupants = sorted([child for child in children if child.slot], key=attrgetter("slot", "linked_at"))
    for older, newer in pairwise(occupants):
        if older.slot == newer.slot:
            message = f"slot {older.slot!r} is occupied by both {older.id!r} and {newer.id!r}"
            yield Violation(RepairStage.TREE, message, [_build_detach_update(older, newer)])


def _build_detach_update(older: ComponentRecord, newer: ComponentRecord) -> Update:
    """Detach `older`. Its link conflicts with that of `newer`, so it must have ended before that link was created."""
    clock = max(timestamps.get_current_time(), older.clock + 1, newer.clock + 1)
    fields = {
        "parent_id": None,
        "slot": "",
        "since": MIN_TIME,
        "attach_entry_number": 0,
        "linked_at": clock,
        "clock": clock,
        "detached_at": newer.since if newer.since > older.since else older.detached_at,
    }
    return Update(COMPONENTS, (older.id,), fields, Equal("clock", older.clock))


def _find_entry_count_violations(component: ComponentRecord, entries_by_kind: _EntriesByKind) -> Iterator[Violation]:
    """Compare the record's entry counts and clock with its ledger.

    Other entries refer to these by sequence number, so a repair never lowers a count. It fills gaps with placeholders.
    """
    for entry_type in SEQUENCED_ENTRY_TYPES:
        kind, recorded_count = entry_type.kind, getattr(component, entry_type.count_field)
        entries = entries_by_kind[kind]
        if not recorded_count and not entries:
            continue
        clocks = {sequence_number: entry.clock for sequence_number, entry in entries.items()}
        expected_count = max([recorded_count, *entries])
        placeholder_puts = []
        for sequence_number in range(1, expected_count + 1):
            if sequence_number not in entries:
                clocks[sequence_number] = clocks.get(sequence_number - 1, component.created_at) + 1
                key = make_sequenced_key(component.id, kind, sequence_number)
                body = entry_type(REPAIR_CONTEXT)
                placeholder_puts.append(Put(LEDGER, encode_entry(key, clocks[sequence_number], body), Absent()))
        expected_clock = max(component.clock, *clocks.values())
        if placeholder_puts or expected_count != recorded_count:
            message = (
                f"{entry_type.count_field} is {recorded_count:,}, but the ledger has {len(entries):,} such entries"
            )
        elif expected_clock != component.clock:
            message = f"clock is {component.clock}, but its ledger has a {kind.value!r} entry at {expected_clock}"
        else:
            continue
        fields = {entry_type.count_field: expected_count, "clock": expected_clock}
        update = Update(COMPONENTS, (component.id,), fields, Equal("clock", component.clock))
        yield Violation(RepairStage.COUNTS, message, [*placeholder_puts, update])


def _find_update_time_violations(component: ComponentRecord, ledger: _ComponentLedger) -> Iterator[Violation]:
    """If `updated_at` is too early, an update that arrives late overwrites a newer value."""
    updates = decode_updates(ledger.entries_by_kind[AuditEntry.kind].values())
    last_time = max([update.time for update in updates], default=None)
    if last_time is not None and not may_have_updates_after(component, last_time - 1):
        message = f"updated_at is {component.updated_at}, but its ledger has an update at {last_time}"
        repair = SetAggregates(component.id, component.clock, component.id, {"updated_at": last_time})
        yield Violation(RepairStage.AGGREGATES, message, repair)


def _find_lot_time_violations(component: ComponentRecord, ledger: _ComponentLedger) -> Iterator[Violation]:
    """If `lots_updated_at` is too early, a lot record or void that arrives late overrides a newer one."""
    if component.lots_updated_at is None:
        return
    times = compute_last_event_times(component, ledger.entries_by_kind[AuditEntry.kind].values())
    if (last_time := max([component.lots_updated_at, *times.values()])) > component.lots_updated_at:
        message = f"lots_updated_at is {component.lots_updated_at}, but its ledger has a lot event at {last_time}"
        repair = SetAggregates(component.id, component.clock, component.id, {"lots_updated_at": last_time})
        yield Violation(RepairStage.AGGREGATES, message, repair)


def _find_aggregate_violations(component: ComponentRecord, children: list[ComponentRecord]) -> Iterator[Violation]:
    """The aggregates must equal those computed from `children`, and no child's clock may exceed the component's."""
    expected = replace(
        component, tree_checksum=0, child_checksum=0, descendant_counts=(), subtree_hold_count=len(component.holds)
    )
    if children:
        expected = add_child_aggregates(expected, children)
    max_clock_record = max([component, *children], key=attrgetter("clock"))
    if _get_aggregates(expected) != _get_aggregates(component) or max_clock_record is not component:
        aggregates = dict(zip(AGGREGATE_FIELDS, _get_aggregates(expected), strict=True))
        incorrect_fields = [name for name, value in aggregates.items() if value != getattr(component, name)]
        message = f"its aggregates do not match its children's records: {', '.join(incorrect_fields or ['clock'])}"
        repair = SetAggregates(component.id, component.clock, max_clock_record.id, aggregates)
        yield Violation(RepairStage.AGGREGATES, message, repair)


def _find_path_violations(
    replica: Replica,
    component: ComponentRecord,
    ancestors: list[ComponentRecord],
    expected: dict[str, str | int],
    shard_count: int,
) -> Iterator[Violation]:
    """`expected` are index attributes that differ from those of `component`."""
    incorrect_field = next(name for name in INDEX_FIELDS if getattr(component, name) != expected[name])
    is_stale = component.path_version < int(expected["path_version"])
    if is_stale and any(replica.get_entry(make_reindex_task_key(ancestor.id, shard_count)) for ancestor in ancestors):
        return  # a pending reindex task will update it
    message = f"its {incorrect_field} is {getattr(component, incorrect_field)!r}, not {expected[incorrect_field]!r}"
    update = Update(COMPONENTS, (component.id,), expected, Equal("clock", component.clock))
    yield Violation(RepairStage.PATHS, message, [update])
