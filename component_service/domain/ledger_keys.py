"""Builds and parses every ledger key. The strings and the zero padding are a stored format.

    subject       key                   body            content
    part#ID       members#NUMBER        ChildrenEntry   children that were attached, detached or given a new type
                  links#NUMBER          EndedLinkEntry  an ended link to a parent
                  notes#NUMBER          AuditEntry      changes to the type, attributes, lots and holds
    lot#ID        head                  LotState
                  parts#CLOCK#RECEIPT   IdList          components that were added to the lot
                  into#LOT              IdList          a derived lot, written by the last write that added or voided it
                  from#CLOCK#RECEIPT    IdList          source lots that were recorded, including repeats
                  void#CLOCK#RECEIPT    IdList          source lots that were voided
    lots          LOT_ID                (empty)         the index of lots
    hold#ID       head                  HoldState
                  parts#NUMBER          IdList          components that the hold may apply to
                  scope#COMPONENT_ID    HoldOverride    an exception to the hold's lot or lists
    holds         open#HOLD_ID          IndexEntry      the index of open holds, without scrap holds
                  pending               PendingHolds    the holds that are still being applied
    selection#ID  parts#NUMBER          IdList          the components that a request selected for a hold
                  missing#NUMBER        IdList          the requested ids that matched no component
                  unparsable#NUMBER     IdList          the components that the filter could not evaluate
    slot#ID       SLOT                  SlotIndexEntry  the `members` entries of a large parent that change the slot
    slots         COMPONENT_ID          (empty)         the clock is the number of the last indexed `members` entry
    snapshot#ID   subtree               Snapshot        the component's compressed GetSubtree response
    snapshot#ID   children              Snapshot        the component's compressed ListChildren response
    request#ID    receipt               Receipt
    reindex#N     COMPONENT_ID          (empty)         the paths of the component's descendants are stale
    follow-ups#N  CLOCK#RECEIPT         HoldTask

The `head`, `receipt`, `into`, `scope`, `holds`, `slot`, `slots` and `snapshot` entries are mutable state, and the last
two subjects are task queues. All other entries are immutable.
"""

from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from common.store import Between, Key
from component_service.domain.paths import get_shard
from component_service.domain.records import LedgerEntry


class SubjectKind(StrEnum):
    """The text before the first `#` of a subject."""

    COMPONENT = "part"
    LOT = "lot"
    LOT_INDEX = "lots"
    HOLD = "hold"
    HOLD_INDEX = "holds"
    SELECTION = "selection"
    SLOT_INDEX = "slot"
    SLOT_CHECKPOINTS = "slots"
    SNAPSHOT = "snapshot"
    REQUEST = "request"
    REINDEX = "reindex"
    HOLD_TASKS = "follow-ups"
    UNKNOWN = "unknown"
    """Not stored. The parser returns it for any other text."""


class EntryKind(StrEnum):
    """The text before the first `#` of a sort key."""

    CHILDREN = "members"
    ENDED_LINK = "links"
    AUDIT = "notes"
    STATE = "head"
    COMPONENT_LIST = "parts"
    DERIVED_LOT = "into"
    ADDED_SOURCES = "from"
    VOIDED_SOURCES = "void"
    HOLD_OVERRIDE = "scope"
    OPEN_HOLD = "open"
    PENDING_HOLDS = "pending"
    MISSING_IDS = "missing"
    UNPARSABLE_IDS = "unparsable"
    SUBTREE_SNAPSHOT = "subtree"
    CHILDREN_SNAPSHOT = "children"
    RECEIPT = "receipt"
    TASK = "task"
    """Not stored. The sort keys of the two task queues have no prefix."""
    UNKNOWN = "unknown"
    """Not stored. The parser returns it for any other text."""


class ParsedKey(NamedTuple):
    subject_kind: SubjectKind
    subject_id: str
    entry_kind: EntryKind
    suffix: str
    """The sort key after `entry_kind` and `#`. For a task, it is the complete sort key."""

    @property
    def sequence_number(self) -> int:
        """The NUMBER in the key of a component's entry or of a hold's list."""
        return int(self.suffix)


HOLD_TASK_SHARD_COUNT = 8
"""Every write of a lot adds and deletes a task, and one DynamoDB partition takes about 330 of those per second."""
HOLD_TASK_SUBJECTS = tuple(f"{SubjectKind.HOLD_TASKS}#{shard + 1}" for shard in range(HOLD_TASK_SHARD_COUNT))
PENDING_HOLDS_KEY = SubjectKind.HOLD_INDEX.value, EntryKind.PENDING_HOLDS.value
LOT_INDEX_SUBJECT = SubjectKind.LOT_INDEX.value
SLOT_CHECKPOINT_SUBJECT = SubjectKind.SLOT_CHECKPOINTS.value
KEY_CACHE_SIZE = 64  # a write builds some keys once for each of its components
MAX_SEQUENCE_NUMBER = 10**10 - 1
LOT_GRAPH_ID = ""
"""A reserved lot id. Every change to a source link rewrites its state record, so concurrent writes form no cycle."""

_SUBJECT_KINDS = {kind.value: kind for kind in SubjectKind}
_ENTRY_KINDS = {kind.value: kind for kind in EntryKind}
_QUEUE_KINDS = frozenset({SubjectKind.REINDEX, SubjectKind.HOLD_TASKS})


def parse_subject(subject: str) -> tuple[SubjectKind, str]:
    """Return the kind and the id of `subject`. The id may contain `#`."""
    prefix, _, subject_id = subject.partition("#")
    return _SUBJECT_KINDS.get(prefix, SubjectKind.UNKNOWN), subject_id


def parse_key(key: Key) -> ParsedKey:
    subject, sort_key = key
    subject_kind, subject_id = parse_subject(subject)
    if subject_kind in _QUEUE_KINDS:
        return ParsedKey(subject_kind, subject_id, EntryKind.TASK, sort_key)
    prefix, _, suffix = sort_key.partition("#")
    return ParsedKey(subject_kind, subject_id, _ENTRY_KINDS.get(prefix, EntryKind.UNKNOWN), suffix)


def parse_entry_key(entry: LedgerEntry) -> ParsedKey:
    return parse_key((entry.subject, entry.key))


def make_component_subject(component_id: str) -> str:
    return f"{SubjectKind.COMPONENT}#{component_id}"


def make_sequenced_key(component_id: str, kind: EntryKind, sequence_number: int) -> Key:
    return make_component_subject(component_id), _format_sequenced_sort_key(kind, sequence_number)


def make_slot_index_key(parent_id: str, slot: str) -> Key:
    return f"{SubjectKind.SLOT_INDEX}#{parent_id}", slot


def make_slot_checkpoint_key(parent_id: str) -> Key:
    return SLOT_CHECKPOINT_SUBJECT, parent_id


def make_snapshot_key(component_id: str, kind: EntryKind) -> Key:
    return f"{SubjectKind.SNAPSHOT}#{component_id}", kind.value


def make_lot_subject(lot_id: str) -> str:
    return f"{SubjectKind.LOT}#{lot_id}"


def make_lot_key(lot_id: str) -> Key:
    """Return the key of the lot's state record."""
    return make_lot_subject(lot_id), EntryKind.STATE.value


def make_lot_index_key(lot_id: str) -> Key:
    return LOT_INDEX_SUBJECT, lot_id


@lru_cache(KEY_CACHE_SIZE)
def make_lot_list_key(lot_id: str, kind: EntryKind, clock: int, receipt_id: str) -> Key:
    return make_lot_subject(lot_id), f"{kind}#{_format_clock_sort_key(clock, receipt_id)}"


def make_lot_list_range(kind: EntryKind, min_clock: int) -> Between:
    """Return the sort keys of a lot's lists of `kind` that were written at or after `min_clock`."""
    return Between(f"{kind}#{_format_clock_sort_key(max(min_clock, 0), '')}", f"{kind}#~")


def make_derived_lot_key(source_id: str, lot_id: str) -> Key:
    return make_lot_subject(source_id), f"{EntryKind.DERIVED_LOT}#{lot_id}"


def make_lot_list_prefix(lot_id: str, kind: EntryKind) -> tuple[str, str]:
    """Return the subject and the sort key prefix of the lot's lists of `kind`."""
    return make_lot_subject(lot_id), f"{kind}#"


def make_hold_subject(hold_id: str) -> str:
    return f"{SubjectKind.HOLD}#{hold_id}"


@lru_cache(KEY_CACHE_SIZE)
def make_hold_key(hold_id: str) -> Key:
    """Return the key of the hold's state record."""
    return make_hold_subject(hold_id), EntryKind.STATE.value


@lru_cache(KEY_CACHE_SIZE)
def make_hold_list_key(hold_id: str, sequence_number: int) -> Key:
    return make_hold_subject(hold_id), _format_sequenced_sort_key(EntryKind.COMPONENT_LIST, sequence_number)


def make_hold_list_prefix(hold_id: str) -> tuple[str, str]:
    """Return the subject and the sort key prefix of the hold's component lists."""
    return make_hold_subject(hold_id), f"{EntryKind.COMPONENT_LIST}#"


def make_hold_override_key(hold_id: str, component_id: str) -> Key:
    return make_hold_subject(hold_id), f"{EntryKind.HOLD_OVERRIDE}#{component_id}"


def make_open_hold_key(hold_id: str) -> Key:
    return SubjectKind.HOLD_INDEX.value, f"{EntryKind.OPEN_HOLD}#{hold_id}"


def make_selection_key(selection_id: str, kind: EntryKind, sequence_number: int) -> Key:
    return f"{SubjectKind.SELECTION}#{selection_id}", _format_sequenced_sort_key(kind, sequence_number)


def make_selection_prefix(selection_id: str, kind: EntryKind) -> tuple[str, str]:
    """Return the subject and the sort key prefix of the selection's lists of `kind`."""
    return f"{SubjectKind.SELECTION}#{selection_id}", f"{kind}#"


@lru_cache(KEY_CACHE_SIZE)
def make_hold_task_key(clock: int, receipt_id: str) -> Key:
    subject = HOLD_TASK_SUBJECTS[get_shard(receipt_id, HOLD_TASK_SHARD_COUNT) - 1]
    return subject, _format_clock_sort_key(clock, receipt_id)


def parse_hold_task_clock(sort_key: str) -> int:
    """Return the clock of the transaction that added the task. The entry's own `clock` is its lease."""
    return int(sort_key.partition("#")[0])


def make_receipt_key(receipt_id: str) -> Key:
    return f"{SubjectKind.REQUEST}#{receipt_id}", EntryKind.RECEIPT.value


def make_reindex_subject(shard: int) -> str:
    return f"{SubjectKind.REINDEX}#{shard}"


def make_reindex_task_key(component_id: str, shard_count: int) -> Key:
    return make_reindex_subject(get_shard(component_id, shard_count)), component_id


@lru_cache(KEY_CACHE_SIZE)
def _format_sequenced_sort_key(kind: EntryKind, sequence_number: int) -> str:
    return f"{kind}#{sequence_number:010}"


def _format_clock_sort_key(clock: int, receipt_id: str) -> str:
    """Sort by `clock`. Writes to different trees can have equal clocks, so `receipt_id` makes the key unique."""
    return f"{clock:020}#{receipt_id}"
