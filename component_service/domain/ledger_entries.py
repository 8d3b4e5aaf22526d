"""The MessagePack bodies of ledger entries. `ledger_keys` lists the key of each.

Every `name=`, `tag=` and default is a stored format, and so is the field order of an `array_like` struct.
"""

from functools import cache
from typing import Any, ClassVar

import msgspec
from msgspec import Struct, field

from common.errors import DataLoss
from common.store import Key
from component_service.domain.ledger_keys import EntryKind
from component_service.domain.records import LedgerEntry
from component_service.domain.scans import LinkRevision, Scan
from component_service.domain.timestamps import MIN_TIME


class WriteContext(Struct, frozen=True, omit_defaults=True):
    """The request, principal and reason of a write."""

    request_id: str = field(name="request_id")
    principal: str = field(default="", name="by")
    reason: str = field(default="", name="reason")
    occurred_at: int | None = field(default=None, name="occurred_at")
    override_hold: bool = field(default=False, name="override_hold")

    def get_event_time(self, entry_clock: int) -> int:
        """A SequencedEntry omits `occurred_at` only if the server's wall time was equal to the entry's clock."""
        return entry_clock if self.occurred_at is None else self.occurred_at


class SequencedEntry(Struct, omit_defaults=True):
    """An entry of a component's ledger.

    Entries of each `kind` are numbered from 1. The `ComponentRecord` attribute that `count_field` names stores their
    count, so a reader can detect a missing entry.
    """

    kind: ClassVar[EntryKind]
    count_field: ClassVar[str]
    context: WriteContext = field(name="author")


class LinkStart(Struct, array_like=True, gc=False):
    id: str
    type: str
    slot: str
    since: int


class LinkEnd(Struct, frozen=True, array_like=True, gc=False):
    """Ends the link that was created at the clock `linked_at`. A void may follow an earlier end of the same link."""

    id: str
    slot: str
    linked_at: int
    until: int
    void: bool


NO_LINK_END = LinkEnd("", "", 0, MIN_TIME, void=True)


class ChildrenEntry(SequencedEntry):
    """Changes to a parent's children. An entry that detaches one child and attaches one is a replacement."""

    kind, count_field = EntryKind.CHILDREN, "children_entry_count"
    attached: list[LinkStart] = field(default_factory=list, name="fitted")
    detached: list[LinkEnd] = field(default_factory=list, name="taken")
    type_changes: dict[str, str] = field(default_factory=dict, name="retyped")
    """The current type of each child whose type was updated, by id."""
    updated_ids: list[str] | None = field(default=None, name="updated")
    """The children in `attached` that had been updated before. Format 1 has None, which means that any may have."""
    links: list[LinkRevision] = field(default_factory=list, name="links")
    events: list[Scan] = field(default_factory=list, name="events")
    """The scans of this write that are not in `attached` or `detached`. Only the history reads them."""


class EndedLinkEntry(SequencedEntry, kw_only=True):
    """A change to a component's links to its parents.

    A detach that arrived in order sets the fields up to `new_id`. Any other scan sets the last three instead.
    """

    kind, count_field = EntryKind.ENDED_LINK, "ended_link_entry_count"
    parent_id: str = field(default="", name="parent_id")
    attach_entry_number: int = field(default=0, name="fit_entry")
    since: int = field(default=MIN_TIME, name="since")
    end: LinkEnd = field(default=NO_LINK_END, name="taken")
    new_id: str = field(default="", name="new_id")
    scans: list[Scan] = field(default_factory=list, name="scans")
    """Each overwrites the scan with the same key, if there is one."""
    links: list[LinkRevision] = field(default_factory=list, name="links")
    events: list[Scan] = field(default_factory=list, name="events")
    """The scans of this write, as they were submitted. Only the history reads them."""


class SubmittedUpdate(Struct, omit_defaults=True):
    """An update as it was requested, and the values that it overwrote at its event time."""

    type: str = field(default="", name="type")
    set: dict[str, str] = field(default_factory=dict, name="set")
    unset: list[str] = field(default_factory=list, name="unset")
    previous_type: str = field(default="", name="previous_type")
    previous_attributes: dict[str, str] = field(default_factory=dict, name="previous")


class UpdateEvent(Struct, tag="Edited", omit_defaults=True):
    """The change to the component's record. `submitted` is set only if the request was not exactly that change."""

    types: tuple[str, str] | None = field(default=None, name="types")
    before: dict[str, str] = field(default_factory=dict, name="before")
    after: dict[str, str] = field(default_factory=dict, name="after")
    submitted: SubmittedUpdate | None = field(default=None, name="submitted")


class LotEvent(Struct, tag="Tagged", omit_defaults=True):
    lot_id: str = field(name="lot_id")
    void: bool = field(default=False, name="void")
    is_ignored: bool = field(default=False, name="ignored")
    """Whether an opposite event with a later event time had already been recorded."""


class HoldEvent(Struct, tag="Held", omit_defaults=True):
    hold_id: str = field(name="hold_id")
    reason: str = field(name="reason")
    lot_id: str = field(default="", name="lot_id")
    scrap: bool = field(default=False, name="scrap")
    removed: bool = field(default=False, name="lifted")


class AuditEntry(SequencedEntry):
    kind, count_field = EntryKind.AUDIT, "audit_entry_count"
    events: list[UpdateEvent | LotEvent | HoldEvent] = field(default_factory=list, name="notes")


SEQUENCED_ENTRY_TYPES = (ChildrenEntry, EndedLinkEntry, AuditEntry)


class IdList(Struct):
    """Candidate ids, which a void does not remove. Each component's record or lot's state record is authoritative."""

    context: WriteContext = field(name="author")
    ids: list[str] = field(default_factory=list, name="ids")


class LotState(Struct, omit_defaults=True):
    source_ids: list[str] = field(default_factory=list, name="made_from")
    holds: list[str] = field(default_factory=list, name="holds")
    last_source_request_id: str = field(default="", name="derived_by")
    """The request that last changed `source_ids`."""


class HoldState(Struct, omit_defaults=True):
    context: WriteContext = field(name="author")
    placed_at: int = field(name="placed_at")
    lot_id: str = field(default="", name="lot_id")
    scrap: bool = field(default=False, name="scrap")
    list_count: int = field(default=0, name="lists")
    release_context: WriteContext | None = field(default=None, name="released_by")
    component_count: int = field(default=0, name="component_count")
    """The number of components whose `holds` contains this hold. It is not maintained for a scrap hold."""
    has_overrides: bool = field(default=False, name="has_overrides")
    """Whether any component has a HoldOverride for this hold."""


class HoldOverride(Struct):
    """Determines whether an open hold applies to one component, regardless of the hold's lot and lists."""

    context: WriteContext = field(name="author")
    applies: bool = field(name="applies")


class IndexEntry(Struct):
    """The body of an entry whose key is its only content."""


class SlotIndexEntry(Struct, omit_defaults=True):
    """The sequence numbers of a parent's latest ChildrenEntry items that change one slot, in ascending order."""

    entry_numbers: list[int] = field(default_factory=list, name="entries")
    is_truncated: bool = field(default=False, name="truncated")
    """Whether lower numbers were dropped."""


class PendingRequest(Struct, omit_defaults=True):
    """A request whose hold tasks may still add the holds `hold_ids` to components."""

    clock: int = field(name="clock")
    """The clock of the last transaction that added such a task."""
    hold_ids: set[str] = field(default_factory=set, name="holds")
    selection_id: str = field(default="", name="selection_id")


class PendingHolds(Struct, omit_defaults=True):
    """One item for the whole store, so that one get shows whether `subtree_hold_count` can be incomplete."""

    requests: dict[str, PendingRequest] = field(default_factory=dict, name="requests")
    """By receipt id."""


class Receipt(Struct, omit_defaults=True):
    """The progress of a request.

    `component_ids` and `entry_keys` identify the items of its last transaction, unless it had over 100.
    """

    digest: bytes = field(name="digest")
    clock: int = field(default=0, name="clock")
    committed_count: int = field(default=0, name="done")
    """The number of the request's changes that are committed."""
    results: list[str] = field(default_factory=list, name="results")
    hold_task_clocks: list[int] = field(default_factory=list, name="follow_up_clocks")
    component_ids: list[str] = field(default_factory=list, name="parts")
    entry_keys: list[tuple[str, str]] = field(default_factory=list, name="entries")
    ignored_indexes: list[int] = field(default_factory=list, name="ignored")
    """The indexes of the changes that had no effect. The ids of 5,000 could exceed the item size limit."""


class HoldTask(Struct, omit_defaults=True):
    """A reconciliation task: the holds whose scope a write may have changed, and the components to reconcile."""

    context: WriteContext = field(name="author")
    receipt_id: str = field(name="write_id")
    hold_ids: set[str] = field(default_factory=set, name="holds")
    hold_lot_ids: set[str] = field(default_factory=set, name="holds_above_lots")
    """Selects the holds on these lots and on their transitive source lots."""
    component_ids: set[str] = field(default_factory=set, name="parts")
    component_lot_ids: set[str] = field(default_factory=set, name="parts_below_lots")
    """Selects the components of these lots and of their transitive derived lots."""
    include_listed_components: bool = field(default=False, name="listed_parts")
    """Selects the components in each hold's lists."""
    lots_changed: bool = field(default=False, name="lots_changed")
    selection_id: str = field(default="", name="selection_id")
    """Selects the components of this selection."""
    is_registered: bool = field(default=False, name="is_registered")
    """Whether the task's transaction added its request to PendingHolds."""


def encode_entry(key: Key, clock: int, body: Struct) -> LedgerEntry:
    return LedgerEntry(key[0], key[1], clock, msgspec.msgpack.encode(body))


def decode_entry[T: Struct](entry: LedgerEntry, body_type: type[T]) -> T:
    try:
        body: T = _get_decoder(body_type).decode(entry.body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataLoss(f"the ledger entry {entry.key} of {entry.subject!r} is corrupt: {error}") from error
    return body


@cache
def _get_decoder(body_type: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(body_type)
