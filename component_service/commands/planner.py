"""Converts changes and a ReadState to one transaction, without I/O."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import astuple, replace

from common.errors import FailedPrecondition, TracegridError
from common.store import Absent, ConditionCheck, Delete, Equal, Operation, Put, Update
from common.store.limits import MAX_ITEM_BYTES, MAX_TRANSACTION_ITEMS, compute_item_bytes, compute_max_transaction_bytes
from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.read_set import MissingReadsError, ReadState
from component_service.domain import limits
from component_service.domain.checksums import add_child_aggregates, subtract_child_aggregates
from component_service.domain.ledger_entries import Receipt, WriteContext, encode_entry
from component_service.domain.ledger_keys import (
    make_component_subject,
    make_hold_task_key,
    make_receipt_key,
    make_reindex_task_key,
)
from component_service.domain.paths import ROOT_PARENT_POSITION, TreePosition
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord, LedgerEntry
from component_service.storage.consistency import InconsistentReadError

MAX_CHANGES_PER_TRANSACTION = 1000  # bounds the time for which a transaction blocks the event loop and its trees
ENTRY_OVERHEAD_BYTES = 4000  # for the key, the clock and the attribute names of a ledger entry
SIZE_MARGIN_BYTES = 200_000  # for the index attributes and aggregates that `builder.components` does not have yet

_COMPONENT_PREFIX = make_component_subject("")
_ABSENT = Absent()


@dataclass(frozen=True)
class WriteRequest:
    receipt_id: str
    """Equal to `context.request_id`, except in a hold task, which generates its own."""
    context: WriteContext
    shard_count: int
    max_item_count: int
    """The maximum number of items in one transaction."""

    @property
    def is_hold_task(self) -> bool:
        return self.receipt_id != self.context.request_id


@dataclass(frozen=True)
class TransactionPlan:
    operations: list[Operation]
    receipt: Receipt
    is_noop: bool
    """Whether the receipt is the only item that `operations` writes."""
    changed_roots: list[ComponentRecord]
    """The new records of the roots that have descendants, and whose `tree_checksum` changes."""


def plan_transaction(
    request: WriteRequest, state: ReadState, changes: Sequence[Change], previous: Receipt, *, validate_all: bool
) -> TransactionPlan:
    """Plan the longest prefix of `changes` that is within the item and size limits of one transaction.

    `previous` is the request's receipt before this transaction. If `validate_all` is True, the changes after the prefix
    are validated too.
    """
    if not (validate_all and any(change.can_be_rejected for change in changes[1:])):
        validate_all, changes = False, changes[:MAX_CHANGES_PER_TRANSACTION]
    builder, results, change_count = _apply_changes(request, state, changes, stop_at_limit=not validate_all)
    change_count = min(change_count, MAX_CHANGES_PER_TRANSACTION)
    if validate_all:
        _validate_child_counts(builder)
    if not change_count:
        raise FailedPrecondition(
            f"this change needs more than {request.max_item_count} items in one transaction: its trees are too deep",
            reason="TRANSACTION_LIMIT",
        )
    if change_count < len(changes):
        builder, results, _ = _apply_changes(request, state, changes[:change_count], stop_at_limit=True)
    if not validate_all:
        _validate_child_counts(builder)

    receipt = _build_receipt(builder, previous, change_count, results)
    components = _update_aggregates(builder)
    operations = [
        *_build_component_operations(builder, components, request.shard_count),
        *_build_ledger_operations(builder, request.shard_count),
    ]
    is_noop = all(isinstance(operation, ConditionCheck) for operation in operations)
    receipt_entry = encode_entry(make_receipt_key(request.receipt_id), builder.clock, receipt)
    operations.append(Put(LEDGER, receipt_entry, Equal("clock", previous.clock) if previous.clock else Absent()))
    if change_count > 1 and _exceeds_size_limit(builder, operations, request.max_item_count):
        return plan_transaction(request, state, changes[: change_count // 2], previous, validate_all=False)
    return TransactionPlan(operations, receipt, is_noop, _select_changed_roots(state, components))


def _select_changed_roots(state: ReadState, components: Sequence[ComponentRecord]) -> list[ComponentRecord]:
    return [
        root
        for root in components
        if root.descendant_counts
        and root.parent_id is None
        and ((stored := state.components[root.id]) is None or stored.tree_checksum != root.tree_checksum)
    ]


def _exceeds_size_limit(builder: TransactionBuilder, operations: Sequence[Operation], max_item_count: int) -> bool:
    """Return whether an entry or the transaction is too large. Only entries can exceed MAX_COMPONENT_BYTES."""
    entries = [operation.record for operation in operations if isinstance(operation, Put) and operation.table is LEDGER]
    body_sizes = [len(entry.body) for entry in entries if isinstance(entry, LedgerEntry)]
    if max(body_sizes) + ENTRY_OVERHEAD_BYTES > MAX_ITEM_BYTES:
        return True
    max_bytes = compute_max_transaction_bytes(max_item_count)
    component_count = len(operations) - len(entries)
    upper_bound = sum(body_sizes) + len(entries) * ENTRY_OVERHEAD_BYTES + component_count * limits.MAX_COMPONENT_BYTES
    if upper_bound <= max_bytes:
        return False
    return sum(map(compute_item_bytes, [*entries, *builder.components.values()])) > max_bytes - SIZE_MARGIN_BYTES


def _apply_changes(
    request: WriteRequest, state: ReadState, changes: Sequence[Change], *, stop_at_limit: bool
) -> tuple[TransactionBuilder, list[str], int]:
    """Return the builder, the results of the changes, and the number of changes that are within the item limit."""
    builder = TransactionBuilder(state, request.context, request.receipt_id)
    results, change_count = [], 0
    for index, change in enumerate(changes):
        builder.change_index = index
        try:
            result = change.apply_to(builder)
        except MissingReadsError as missing:
            _collect_missing_reads(builder, changes[index + 1 :], missing)
            raise
        if result is not None:
            results.append(result)
        if builder.item_count <= request.max_item_count:
            change_count += 1
        elif stop_at_limit:
            break
    return builder, results, change_count


def _collect_missing_reads(builder: TransactionBuilder, changes: Sequence[Change], missing: MissingReadsError) -> None:
    """Add what `changes` lack to `missing`, so that a late batch is planned a few times, and not once per change."""
    for change in changes:
        try:
            change.apply_to(builder)
        except MissingReadsError as other:
            missing.add_reads(other)
        except TracegridError, InconsistentReadError, LookupError:
            return  # possibly caused by an earlier change that was only partly applied


def _validate_child_counts(builder: TransactionBuilder) -> None:
    parents = [component for component in builder.components.values() if component.children_entry_count]
    max_child_count = max([parent.child_count for parent in parents], default=0)
    if max_child_count + len(builder.components) <= limits.MAX_CHILDREN:
        return
    count_deltas: defaultdict[str | None, int] = defaultdict(int)
    for id, component in builder.components.items():
        count_deltas[component.parent_id] += 1
        if stored := builder.state.components[id]:
            count_deltas[stored.parent_id] -= 1
    for parent in parents:
        id = parent.id
        if count_deltas[id] > 0 and parent.child_count + count_deltas[id] > limits.MAX_CHILDREN:
            raise FailedPrecondition(
                f"{id!r} would have more than {limits.MAX_CHILDREN:,} children", reason="CHILD_LIMIT", ids=[id]
            )


def _build_receipt(builder: TransactionBuilder, previous: Receipt, change_count: int, results: list[str]) -> Receipt:
    has_hold_task = make_hold_task_key(builder.clock, builder.receipt_id) in builder.entries
    receipt = Receipt(
        previous.digest,
        builder.clock,
        committed_count=previous.committed_count + change_count,
        results=previous.results + results,
        hold_task_clocks=previous.hold_task_clocks + ([builder.clock] if has_hold_task else []),
        ignored_indexes=previous.ignored_indexes + [previous.committed_count + i for i in builder.ignored_indexes],
    )
    # A larger transaction is on SQLite, where its items become visible together, so no reader has to wait for them.
    # After a copy to DynamoDB, reading them could exceed the size limit of a read transaction.
    if builder.item_count <= MAX_TRANSACTION_ITEMS:
        receipt.component_ids = list(builder.components)
        # A component's entries are omitted, because its record counts them.
        receipt.entry_keys = [
            (subject, key) for subject, key in builder.entries if not subject.startswith(_COMPONENT_PREFIX)
        ]
    return receipt


def _build_component_operations(
    builder: TransactionBuilder, components: Sequence[ComponentRecord], shard_count: int
) -> Iterator[Operation]:
    """Each operation requires that the component's `clock` is unchanged, which also covers all its descendants."""
    positions: dict[str | None, TreePosition] = {None: ROOT_PARENT_POSITION}
    parent_ids = {component.parent_id for component in components}
    for component in components:
        id, stored = component.id, builder.state.components[component.id]
        has_new_link = component.linked_at == builder.clock
        if has_new_link or id in parent_ids:
            positions[id] = positions[component.parent_id].get_child_position(id, component.linked_at)
        index_attributes = positions[id].get_index_attributes(id, shard_count) if has_new_link else {}
        if stored is None:
            yield Put(COMPONENTS, replace(component, **index_attributes), _ABSENT)
            continue
        # Update only the changed fields, because the reindexer may be writing the index attributes concurrently.
        fields = zip(ComponentRecord.__struct_fields__, astuple(stored), astuple(component), strict=True)
        changed_fields = {name: new for name, old, new in fields if new is not old and new != old} | index_attributes
        yield Update(COMPONENTS, (id,), changed_fields, Equal("clock", stored.clock))
    unchanged_ids = [id for id, component in builder.components.items() if component.clock != builder.clock]
    for id in (*unchanged_ids, *builder.guarded_ids):
        yield ConditionCheck(COMPONENTS, (id,), Equal("clock", builder.get_stored_component(id).clock))


def _update_aggregates(builder: TransactionBuilder) -> list[ComponentRecord]:
    """Return the components that the transaction changes, parents first, with their aggregates updated.

    Each changed parent adds the new records of its changed children, and subtracts their stored records.
    """
    components = {id: component for id, component in builder.components.items() if component.clock == builder.clock}
    child_ids: defaultdict[str | None, list[str]] = defaultdict(list)
    stored_children: defaultdict[str | None, list[ComponentRecord]] = defaultdict(list)
    for id, component in components.items():
        child_ids[component.parent_id].append(id)
        if stored := builder.state.components[id]:
            stored_children[stored.parent_id].append(stored)

    ordered_ids = child_ids.pop(None, [])
    for id in ordered_ids:  # breadth first
        if id in child_ids:
            ordered_ids.extend(child_ids[id])
    for id in reversed(ordered_ids):
        if id in child_ids:
            components[id] = add_child_aggregates(components[id], [components[child_id] for child_id in child_ids[id]])
        if id in stored_children:
            components[id] = subtract_child_aggregates(components[id], stored_children[id])
    return [components[id] for id in ordered_ids]


def _build_ledger_operations(builder: TransactionBuilder, shard_count: int) -> Iterator[Operation]:
    for key, body in builder.entries.items():
        stored = builder.state.entries.get(key)
        yield Put(LEDGER, encode_entry(key, builder.clock, body), Equal("clock", stored.clock) if stored else Absent())
    for key in builder.deleted_keys:
        yield Delete(LEDGER, key)
    for id in builder.reindex_ids:
        subject, sort_key = make_reindex_task_key(id, shard_count)
        yield Put(LEDGER, LedgerEntry(subject, sort_key, builder.clock))
