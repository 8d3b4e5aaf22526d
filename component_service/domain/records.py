"""The components table with its two indexes, and the ledger table.

Every `name=` and default is a stored format. So are the Python names of key fields, which are the SQLite column names.
"""

from msgspec import field

from common.store import Index, Record, Table
from component_service.domain.timestamps import MIN_TIME


class ComponentRecord(Record, frozen=True):
    id: str = field(name="ComponentId")
    type: str = field(default="", name="Type")
    attributes: dict[str, str] = field(default_factory=dict, name="Attributes")
    version: int = field(default=1, name="Version")
    """Incremented by each change to `type` or `attributes`."""
    created_at: int = field(default=0, name="CreatedAt")
    created_by: str = field(default="", name="CreatedBy")
    made_at: int = field(default=MIN_TIME, name="MadeAt")
    """The event time of the creation."""
    lots: tuple[str, ...] = field(default=(), name="Lots")
    holds: tuple[str, ...] = field(default=(), name="Holds")

    # The link to the parent. These fields are authoritative for the tree structure.
    parent_id: str | None = field(default=None, name="ParentId")
    slot: str = field(default="", name="Slot")
    linked_at: int = field(default=0, name="LinkedAt")
    """The clock at which the component was last created, attached or detached."""
    since: int = field(default=MIN_TIME, name="Since")
    """The event time at which the link started."""
    attach_entry_number: int = field(default=0, name="FitEntry")
    """The sequence number of the parent's ChildrenEntry that records the link's principal and reason."""
    detached_at: int = field(default=MIN_TIME, name="LeftAt")
    """The event time at which the last link ended, excluding voided links.

    It is later if a scan without effect, such as a repeated one, is later. A scan dated before it is out of order.
    """

    # Index attributes, derived from the ancestors' links. After an ancestor moves, they are stale until reindexed.
    graph_id: str = field(default="", name="GraphId")
    path: str = field(default="", name="Path")
    path_version: int = field(default=0, name="Stamp")
    """The maximum `linked_at` on the ancestor path that `path` was built from."""

    # Aggregates over the subtree, updated in the same transaction as the subtree.
    clock: int = field(default=0, name="Clock")
    """The logical timestamp of the last write to the component or to a descendant."""
    tree_checksum: int = field(default=0, name="TreeSum")
    child_checksum: int = field(default=0, name="ChildSum")
    descendant_counts: tuple[int, ...] = field(default=(), name="Sizes")
    """The number of descendants at each depth, starting with the children."""
    subtree_hold_count: int = field(default=0, name="HeldBelow")
    """The total length of `holds` over the component and its descendants."""
    has_nested_children: bool = field(default=False, name="Nested")
    """Whether any child has ever had children. If False, a ledger traversal stops at the children."""

    # The number of ledger entries of each kind.
    children_entry_count: int = field(default=0, name="MemberEntries")
    ended_link_entry_count: int = field(default=0, name="LinkEntries")
    audit_entry_count: int = field(default=0, name="NoteEntries")

    updated_at: int | None = field(default=None, name="UpdatedAt")
    """The latest event time of any update. It is None if there was none, or if format 1 recorded them all."""
    lots_updated_at: int | None = field(default=None, name="LotsUpdatedAt")
    """The latest event time of any lot record or void. It is None if there was none, or if format 1 has them all."""

    @property
    def child_count(self) -> int:
        return sum(self.descendant_counts[:1])


class ChildRow(Record, frozen=True):
    id: str = field(name="ComponentId")
    type: str = field(name="Type")
    attributes: dict[str, str] = field(name="Attributes")
    version: int = field(name="Version")
    slot: str = field(name="Slot")
    clock: int = field(name="Clock")
    descendant_counts: tuple[int, ...] = field(name="Sizes")
    subtree_hold_count: int = field(name="HeldBelow")


class TreeRow(Record, frozen=True):
    id: str = field(name="ComponentId")
    type: str = field(name="Type")
    slot: str = field(name="Slot")
    linked_at: int = field(name="LinkedAt")
    parent_id: str | None = field(default=None, name="ParentId")


class LedgerEntry(Record, frozen=True):
    """`ledger_keys` defines `subject` and `key`, and `ledger_entries` defines `body`."""

    subject: str = field(name="Subject")
    key: str = field(name="EntryKey")
    clock: int = field(name="Clock")
    body: bytes = field(default=b"", name="Body")


BY_PARENT = Index("GSI1", ChildRow, ("parent_id", "id"))
BY_PATH = Index("GSI2", TreeRow, ("graph_id", "path"))
COMPONENTS = Table("parts", ComponentRecord, ("id",), (BY_PARENT, BY_PATH), deletion_protection=True)
LEDGER = Table("ledger", LedgerEntry, ("subject", "key"), deletion_protection=True, has_final_batch_writes=True)
