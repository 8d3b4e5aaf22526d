"""A copy of both tables in a temporary SQLite database, so that a check's memory use is independent of the store size.

The replica records what the rules read, so that only those items are refreshed before a violation is reported.
"""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, lru_cache, partial
from itertools import count, product
from typing import Any, NamedTuple

import apsw
import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from common.store import Key
from component_service.domain.holds import SCRAP_HOLD_PREFIX, compute_lot_closure, make_scrap_hold_id
from component_service.domain.ledger_entries import (
    ChildrenEntry,
    HoldTask,
    IdList,
    LinkEnd,
    LinkStart,
    LotState,
    PendingHolds,
    decode_entry,
)
from component_service.domain.ledger_keys import (
    EntryKind,
    ParsedKey,
    SubjectKind,
    make_lot_key,
    parse_entry_key,
    parse_key,
)
from component_service.domain.paths import TreePosition, compute_position
from component_service.domain.records import ComponentRecord, LedgerEntry
from component_service.domain.scans import LinkRevision
from component_service.domain.snapshots import is_corrupt
from component_service.integrity import replica_sql
from component_service.storage.temporary_database import open_temporary_database, translate_disk_errors

PAGE_CACHE_KB = 64_000
TARGETS_PER_PAGE = 200
MAX_CACHED_RECORDS = 4096
_HAS_CHILDREN, _HAS_ENTRIES = 1, 2


class TargetKind(IntEnum):
    """Targets are checked in this order, and so are repairs of the same stage."""

    HOLD = 0
    LOT = 1
    REQUEST = 2
    """A request that is applying holds, by receipt id."""
    COMPONENT = 3
    SNAPSHOT = 4
    """A subtree snapshot that was corrupt when it was scanned, by component id."""


_TARGET_TABLES = {
    TargetKind.HOLD: "holds",
    TargetKind.LOT: "lots",
    TargetKind.REQUEST: "requests",
    TargetKind.COMPONENT: "components",
    TargetKind.SNAPSHOT: "snapshots",
}


class CheckTarget(NamedTuple):
    kind: TargetKind
    id: str


class ParentEntryReference(Struct, array_like=True, gc=False):
    """One change to one child in a parent's ChildrenEntry. One of `start`, `end`, `new_type` and `revision` is set."""

    parent_id: str
    sequence_number: int
    position: int
    """The order in which the changes of one entry apply."""
    clock: int
    start: LinkStart | None = None
    end: LinkEnd | None = None
    new_type: str | None = None
    revision: LinkRevision | None = None


class ComponentSummary(Struct, gc=False):
    """What one statement reads about each of a page of components."""

    id: str
    record: ComponentRecord | None
    parent_references: list[ParentEntryReference]
    listing_subjects: list[str]
    """The lots and holds whose lists contain `id`."""
    may_have_children: bool
    may_have_entries: bool
    may_be_scrapped: bool


class AncestorPath(NamedTuple):
    records: list[ComponentRecord]
    """They start at the root, at a missing parent's child, or in a cycle."""
    position: TreePosition | None
    """The position of the last record, or None if `records` does not start at a root."""


class _CompactRecord(ComponentRecord, frozen=True, array_like=True):
    """A ComponentRecord that is encoded without its field names, which are larger than the values."""


@dataclass
class RuleReadSet:
    """The items that the violations of one CheckTarget depend on."""

    component_ids: set[str] = field(default_factory=set)
    parent_ids: set[str] = field(default_factory=set)
    """Components whose children were read."""
    ledger_component_ids: set[str] = field(default_factory=set)
    """Components whose ledger entries were read."""
    entry_keys: set[Key] = field(default_factory=set)
    list_prefixes: set[Key] = field(default_factory=set)
    """The subject and sort key prefix of each group of IdList entries that was read."""
    request_ids: set[str] = field(default_factory=set)
    """Requests whose lists or hold tasks may not be visible yet."""


_encode_value = msgspec.msgpack.Encoder().encode
_decode_component = msgspec.msgpack.Decoder(_CompactRecord).decode
_encode_reference = msgspec.json.Encoder().encode  # SQL can join JSON values into an array
_decode_references = msgspec.json.Decoder(list[ParentEntryReference]).decode
_decode_subjects = msgspec.json.Decoder(list[str]).decode


class Replica:
    """`list_children` and the methods that get one item add to `read_set`. For other reads, the rule must do so."""

    def __init__(self, database: apsw.Connection) -> None:
        self._database = database
        self._get_cached_component = lru_cache(MAX_CACHED_RECORDS)(self._select_component)
        self._get_cached_entry = lru_cache(MAX_CACHED_RECORDS)(self._select_entry)
        self.pending_hold_tasks: list[HoldTask] = []
        self.start_read_set()

    def start_read_set(self) -> None:
        """Call this before each evaluation. Only the first of its repeated reads adds to `read_set`."""
        self.read_set = RuleReadSet()
        self.get_ancestor_path = cache(self._read_ancestor_path)
        self.get_lot_closure = cache(partial(compute_lot_closure, get_lot=self.get_lot))

    def iter_target_pages(self, kind: TargetKind) -> Iterator[list[CheckTarget]]:
        query, last_id = f"SELECT id FROM {_TARGET_TABLES[kind]} WHERE id > ? ORDER BY id LIMIT {TARGETS_PER_PAGE}", ""
        while rows := self._select_rows(query, last_id):
            yield [CheckTarget(kind, id) for (id,) in rows]
            (last_id,) = rows[-1]

    def iter_summary_pages(self) -> Iterator[list[ComponentSummary]]:
        """Yield the components in scan order, in which siblings are often adjacent. No row is ever deleted."""
        # Scrap hold ids are hashes, so only a hold that lacks its owner justifies computing that of each component.
        query = "SELECT 1 FROM holds WHERE id GLOB ? AND has_owner IS NULL LIMIT 1"
        may_be_scrapped = bool(self._select_rows(query, f"{SCRAP_HOLD_PREFIX}*"))
        for first in count(1, TARGETS_PER_PAGE):
            if not (summaries := self._select_summaries(first, first + TARGETS_PER_PAGE - 1, may_be_scrapped)):
                return
            yield summaries

    def get_summary(self, id: str) -> ComponentSummary:
        ((number,),) = self._select_rows("SELECT number FROM components WHERE id = ?", id)
        return self._select_summaries(number, number, may_be_scrapped=True)[0]

    def get_component(self, id: str) -> ComponentRecord | None:
        self.read_set.component_ids.add(id)
        return self._get_cached_component(id)

    def list_children(self, parent_id: str) -> list[ComponentRecord]:
        self.read_set.parent_ids.add(parent_id)
        rows = self._select_rows("SELECT record FROM components WHERE parent_id = ?", parent_id)
        return [_decode_component(record) for (record,) in rows]

    def get_entry(self, key: Key) -> LedgerEntry | None:
        self.read_set.entry_keys.add(key)
        return self._get_cached_entry(key)

    def get_state_record[B: Struct](self, key: Key, body_type: type[B]) -> B | None:
        entry = self.get_entry(key)
        return None if entry is None else decode_entry(entry, body_type)

    def get_lot(self, lot_id: str) -> LotState | None:
        return self.get_state_record(make_lot_key(lot_id), LotState)

    def list_entries(self, subject: str) -> list[LedgerEntry]:
        rows = self._select_rows("SELECT * FROM entries WHERE subject = ? ORDER BY key", subject)
        return [LedgerEntry(*row) for row in rows]

    def list_keys(self, subject: str) -> list[ParsedKey]:
        rows = self._select_rows("SELECT key FROM entries WHERE subject = ? ORDER BY key", subject)
        return [parse_key((subject, sort_key)) for (sort_key,) in rows]

    def get_source_subjects(self, lot_id: str) -> set[str]:
        """Return the subjects that list `lot_id` as a derived lot."""
        query = "SELECT subject FROM list_references WHERE id = ? AND kind = ?"
        return {subject for (subject,) in self._select_rows(query, lot_id, EntryKind.DERIVED_LOT.value)}

    def find_lot_of_hold(self, hold_id: str) -> str:
        """Return the lot that a lot's state record or a HoldTask associates with `hold_id`, or an empty string."""
        return str(self._select_rows("SELECT coalesce(max(lot_id), '') FROM holds WHERE id = ?", hold_id)[0][0])

    def add_components(self, components: Iterable[ComponentRecord]) -> None:
        """Store `components` without their attributes, which no rule reads."""
        records = [replace(record, attributes={}) if record.attributes else record for record in components]
        rows = [(record.id, record.parent_id, _encode_value(astuple(record))) for record in records]
        self._execute_many(replica_sql.UPSERT_RECORD, rows)
        self._flag_components({record.parent_id for record in records if record.parent_id}, _HAS_CHILDREN)
        held_records = [record for record in records if record.holds]
        self._add_targets(TargetKind.HOLD, {hold_id for record in held_records for hold_id in record.holds})
        scrap_rows = [(id,) for record in held_records if (id := make_scrap_hold_id(record.id)) in record.holds]
        self._execute_many("UPDATE holds SET has_owner = 1 WHERE id = ?", scrap_rows)
        self._get_cached_component.cache_clear()

    def add_entries(self, entries: Iterable[LedgerEntry]) -> None:
        """Store and index those of `entries` that a rule can read."""
        keyed_entries = [(key, entry) for entry in entries if _is_replicated(entry, (key := parse_entry_key(entry)))]
        self._execute_many("REPLACE INTO entries VALUES (?, ?, ?, ?)", [astuple(entry) for _, entry in keyed_entries])
        self._get_cached_entry.cache_clear()
        component_ids = [key.subject_id for key, _ in keyed_entries if key.subject_kind is SubjectKind.COMPONENT]
        self._flag_components(component_ids, _HAS_ENTRIES)
        for key, entry in keyed_entries:
            if key.entry_kind is not EntryKind.AUDIT:  # the most common kind refers to nothing
                self._index_entry(entry, key)

    def update_components(self, components: Mapping[str, ComponentRecord | None]) -> bool:
        """Return whether any of `components` differed from the replica. Components are never deleted."""
        changed_components = [
            component
            for id, component in components.items()
            if component and _get_replicated_fields(component) != _get_replicated_fields(self._get_cached_component(id))
        ]
        self.add_components(changed_components)
        return bool(changed_components)

    def update_entries(self, entries: Mapping[Key, LedgerEntry | None]) -> bool:
        """Return whether any of `entries` differed from the replica. The value None deletes an entry."""
        changed_entries = {key: entry for key, entry in entries.items() if entry != self._get_cached_entry(key)}
        self._execute_many("DELETE FROM entries WHERE subject = ? AND key = ?", list(changed_entries))
        self.add_entries(entry for entry in changed_entries.values() if entry)
        return bool(changed_entries)

    def _index_entry(self, entry: LedgerEntry, key: ParsedKey) -> None:
        """Store the references in `entry`, and add whatever it refers to as a CheckTarget."""
        match key.subject_kind, key.entry_kind:
            case SubjectKind.COMPONENT, EntryKind.CHILDREN:
                self._index_children_entry(entry, key)
            case SubjectKind.SNAPSHOT, _:
                self._add_targets(TargetKind.SNAPSHOT, [key.subject_id])
            case SubjectKind.REINDEX, _:
                self._add_targets(TargetKind.COMPONENT, [key.suffix])
            case SubjectKind.LOT, EntryKind.STATE:
                self._add_targets(TargetKind.LOT, [key.subject_id])
                self._set_lots_of_holds(decode_entry(entry, LotState).holds, [key.subject_id])
            case SubjectKind.LOT | SubjectKind.HOLD, EntryKind.COMPONENT_LIST | EntryKind.DERIVED_LOT:
                rows = [(id, key.entry_kind.value, entry.subject) for id in decode_entry(entry, IdList).ids]
                self._execute_many("REPLACE INTO list_references VALUES (?, ?, ?)", rows)
            case SubjectKind.HOLD_TASKS, _:
                task = decode_entry(entry, HoldTask)
                self._add_targets(TargetKind.HOLD, task.hold_ids)
                self._set_lots_of_holds(task.hold_ids, task.component_lot_ids)
                self._add_targets(TargetKind.REQUEST, [task.receipt_id] if task.is_registered else [])
            case SubjectKind.HOLD_INDEX, EntryKind.PENDING_HOLDS:
                requests = decode_entry(entry, PendingHolds).requests
                self._add_targets(TargetKind.REQUEST, requests)
                self._add_targets(TargetKind.HOLD, {id for request in requests.values() for id in request.hold_ids})
        if key.subject_kind is SubjectKind.HOLD:
            self._add_targets(TargetKind.HOLD, [key.subject_id])

    def _index_children_entry(self, entry: LedgerEntry, key: ParsedKey) -> None:
        body, parent_id = decode_entry(entry, ChildrenEntry), key.subject_id
        positions = count()
        make_reference = partial(ParentEntryReference, parent_id, key.sequence_number)
        references = [(end.id, make_reference(next(positions), entry.clock, end=end)) for end in body.detached]
        references += [(start.id, make_reference(next(positions), entry.clock, start)) for start in body.attached]
        references += [(link.id, make_reference(next(positions), entry.clock, revision=link)) for link in body.links]
        references += [
            (id, make_reference(next(positions), entry.clock, new_type=type)) for id, type in body.type_changes.items()
        ]
        rows = [(child_id, _encode_reference(reference)) for child_id, reference in references]
        try:
            self._execute_many(replica_sql.INSERT_REFERENCE, rows)
        except apsw.ConstraintError:  # a child has no record
            self._add_targets(TargetKind.COMPONENT, [child_id for child_id, _ in rows])
            self._execute_many(replica_sql.INSERT_REFERENCE, rows)

    def _set_lots_of_holds(self, hold_ids: Iterable[str], lot_ids: Iterable[str]) -> None:
        self._execute_many("REPLACE INTO holds (id, lot_id) VALUES (?, ?)", list(product(hold_ids, lot_ids)))

    def _flag_components(self, ids: Iterable[str], flag: int) -> None:
        self._execute_many(replica_sql.UPSERT_FLAGS, [(id, flag) for id in ids])

    def _add_targets(self, kind: TargetKind, ids: Iterable[str]) -> None:
        self._execute_many(f"INSERT OR IGNORE INTO {_TARGET_TABLES[kind]} (id) VALUES (?)", [(id,) for id in ids])

    def _select_component(self, id: str) -> ComponentRecord | None:
        record = self._database.execute("SELECT record FROM components WHERE id = ?", (id,)).get
        return None if record is None else _decode_component(record)

    def _select_summaries(self, first_number: int, last_number: int, may_be_scrapped: bool) -> list[ComponentSummary]:
        rows = self._select_rows(replica_sql.SELECT_SUMMARIES, first_number, last_number)
        return [
            ComponentSummary(
                id,
                record and _decode_component(record),
                _decode_references(references),
                _decode_subjects(subjects),
                flags & _HAS_CHILDREN,
                flags & _HAS_ENTRIES,
                may_be_scrapped,
            )
            for id, record, flags, references, subjects in rows
        ]

    def _read_ancestor_path(self, id: str | None) -> AncestorPath:
        """Return the path that ends with the component `id`. It is empty if `id` is None, or has no record."""
        path: dict[str, ComponentRecord] = {}
        while id is not None and id not in path and (component := self.get_component(id)):
            path[id], id = component, component.parent_id
        records = [*reversed(path.values())]
        return AncestorPath(records, compute_position(records) if id is None else None)

    def _select_entry(self, key: Key) -> LedgerEntry | None:
        row = self._database.execute("SELECT * FROM entries WHERE subject = ? AND key = ?", key).get
        return None if row is None else LedgerEntry(*row)

    def _select_rows(self, query: str, *parameters: str | int) -> list[Any]:
        return self._database.execute(query, parameters).fetchall()

    def _execute_many(self, statement: str, rows: list[Any]) -> None:
        self._database.executemany(statement, rows)


def _is_replicated(entry: LedgerEntry, key: ParsedKey) -> bool:
    if key.subject_kind is SubjectKind.SNAPSHOT:
        return is_corrupt(entry)
    return key.subject_kind is not SubjectKind.REQUEST


def _get_replicated_fields(component: ComponentRecord | None) -> tuple[Any, ...] | None:
    return None if component is None else astuple(replace(component, attributes={}))


@contextmanager
def open_replica() -> Generator[Replica]:
    with (
        translate_disk_errors("check"),
        closing(open_temporary_database(replica_sql.SCHEMA, page_cache_kb=PAGE_CACHE_KB)) as database,
    ):
        yield Replica(database)
