"""Commits a write exactly once, with optimistic concurrency control.

Each transaction has three steps: lock the trees and read their state, plan, and execute. If the plan is rejected or the
transaction conflicts, the cause may be another attempt of the same request, so the stored receipt is read and replayed.
Only if there is none to replay is a rejection raised, or a conflict retried.
"""

import hashlib
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from common.concurrency import yield_to_other_calls
from common.errors import InvalidArgument, TracegridError
from common.store import ConditionFailed, Key, Put, Store, Table
from common.store.limits import MAX_TRANSACTION_ITEMS
from component_service.commands.change import Change, collect_reads, select_changes_for_ids
from component_service.commands.locks import TreeLocks
from component_service.commands.planner import TransactionPlan, WriteRequest, plan_transaction
from component_service.commands.read_set import ReadSet, ReadState, plan_with_dependent_reads, read_state
from component_service.commands.step_sizer import StepSizer
from component_service.domain.ledger_entries import Receipt, WriteContext, decode_entry
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    PENDING_HOLDS_KEY,
    make_hold_key,
    make_hold_task_key,
    make_lot_key,
    make_receipt_key,
    parse_key,
)
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord, LedgerEntry
from component_service.storage.consistency import InconsistentReadError, retry_until_consistent, transact_get_many
from component_service.storage.ledger import ChildLinkCache
from component_service.storage.pending_holds import PendingHoldReader

MAX_CHANGES_WITHOUT_YIELD = 250  # for more, reading, planning and executing each take milliseconds

_LOT_GRAPH_KEY = make_lot_key(LOT_GRAPH_ID)
_STATE_DEPENDENT_ERRORS = (
    TracegridError,
    InconsistentReadError,
    LookupError,
    ValueError,
    ArithmeticError,
    RecursionError,
)
"""The errors that the values in a ReadState can cause in the planner.

An inconsistent state can cause more than a false rejection. For example, if a link history is newer than the child's
record, a slot's lower bound is MAX_TIME, and formatting it raises OverflowError.
"""


@dataclass
class WriteProgress:
    """What one call of `commit_changes` has done so far."""

    was_sent: bool = False
    """Whether a transaction has been sent, and so may have committed."""
    is_recorded: bool = False
    """Whether a transaction of the request is known to have committed."""
    has_conflicted: bool = False
    """Whether an attempt has conflicted, after which `ReadSet.absent_ids` are read too."""
    hold_tasks: dict[Key, LedgerEntry] = field(default_factory=dict)
    """The tasks that the call committed."""
    lot_keys: set[Key] = field(default_factory=set)
    """The state records of the lots that the call read."""


class _WriteConflictError(InconsistentReadError):
    """The read state or the receipt changed before the commit. `retry_until_consistent` retries the transaction."""

    def __init__(self, state: ReadState, planner_error: Exception | None = None) -> None:
        super().__init__(f"the tree of {min(state.root_ids)!r}" if state.root_ids else "the read set of this write")
        self.planner_error = planner_error


class _PlanRejectedError(Exception):
    """The planner raised `error` for a read state that was then verified, so a retry would raise it again."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class TransactionWriter:
    def __init__(
        self,
        store: Store,
        link_cache: ChildLinkCache,
        shard_count: int,
        on_tree_changed: Callable[[ComponentRecord], None] = lambda root: None,
    ) -> None:
        """`on_tree_changed` is called after a commit, with each of `TransactionPlan.changed_roots`."""
        self._on_tree_changed = on_tree_changed
        self._store, self._link_cache, self._shard_count = store, link_cache, shard_count
        self._tree_locks = TreeLocks()
        self.pending_hold_reader = PendingHoldReader(store)

    async def commit_changes(
        self, context: WriteContext, changes: Sequence[Change], digest: bytes, progress: WriteProgress
    ) -> Receipt:
        """Validate all `changes`, and commit them in order, in as few transactions as contention allows."""
        # A single change has the same limit on every backend, so that all of them reject the same requests.
        max_item_count = self._store.max_transaction_items if len(changes) > 1 else MAX_TRANSACTION_ITEMS
        request = WriteRequest(context.request_id, context, self._shard_count, max_item_count)
        return await self._commit_in_steps(request, changes, Receipt(digest), progress)

    async def commit_task_changes(self, context: WriteContext, changes: Sequence[Change]) -> None:
        """Commit the changes of a hold task.

        They are attributed to the request in `context`, but have their own receipt, which is stored only if they write
        another item.
        """
        request = WriteRequest(generate_request_id(), context, self._shard_count, self._store.max_transaction_items)
        await self._commit_in_steps(request, changes, Receipt(b""), WriteProgress())

    async def _commit_in_steps(
        self, request: WriteRequest, changes: Sequence[Change], receipt: Receipt, progress: WriteProgress
    ) -> Receipt:
        sizer = StepSizer(len(changes), request)
        while receipt.committed_count < len(changes):
            receipt = await retry_until_consistent(self._commit_or_replay, request, changes, receipt, sizer, progress)
            progress.is_recorded = True
            sizer.record_commit()
        return receipt

    async def _commit_or_replay(
        self,
        request: WriteRequest,
        changes: Sequence[Change],
        previous: Receipt,
        sizer: StepSizer,
        progress: WriteProgress,
    ) -> Receipt:
        """Return a new or replayed receipt, whose `committed_count` exceeds that of `previous`."""
        try:
            return await self._attempt_transaction(request, changes, previous, sizer, progress)
        except _WriteConflictError:
            progress.has_conflicted = True
            if receipt := await self._read_newer_receipt(request, previous):
                return receipt
            raise
        except _PlanRejectedError as rejection:
            if receipt := await self._read_newer_receipt(request, previous):
                return receipt
            raise _describe_partial_commit(rejection.error, previous) from rejection.error.__cause__

    async def _attempt_transaction(
        self,
        request: WriteRequest,
        changes: Sequence[Change],
        previous: Receipt,
        sizer: StepSizer,
        progress: WriteProgress,
    ) -> Receipt:
        step, plan = changes[previous.committed_count : previous.committed_count + sizer.size], None
        try:
            async with self._lock_and_read(step, assume_absent=not progress.has_conflicted) as state:
                await _yield_if_large(step)
                plan = await self._create_plan(request, state, step, previous, sizer.validate_all)
                await _yield_if_large(step)
                return await self._execute_plan(request, state, plan, previous, progress)
        except _WriteConflictError as conflict:
            if plan:
                sizer.record_conflict(plan.receipt.committed_count - previous.committed_count, len(plan.operations))
            elif isinstance(conflict.planner_error, TracegridError):
                await self._confirm_rejection(request, step, previous, conflict.planner_error)
            raise

    @asynccontextmanager
    async def _lock_and_read(
        self, changes: Sequence[Change], *, assume_absent: bool = False
    ) -> AsyncGenerator[ReadState]:
        """Yield the state that `changes` read, with their trees locked. The first read identifies the trees."""
        read_set = collect_reads(changes)
        if not assume_absent:
            read_set.absent_ids.clear()
        state = await read_state(self._store, self._link_cache, read_set)
        async with self._tree_locks.acquire(_get_lock_keys(read_set, state)) as was_contended:
            if was_contended:  # the previous lock owner has probably changed the trees
                state = await read_state(self._store, self._link_cache, read_set, state.components)
            if read_set.hold_check_ids:
                roots = [component for id in read_set.hold_check_ids if (component := state.components[id])]
                state.pending_holds.update(await self.pending_hold_reader.find_in_subtrees(state.pending, roots))
            yield state

    async def _create_plan(
        self, request: WriteRequest, state: ReadState, changes: Sequence[Change], previous: Receipt, validate_all: bool
    ) -> TransactionPlan:
        """Return a plan. If planning fails, raise a conflict if `state` has changed, and a rejection otherwise."""
        try:
            plan = partial(plan_transaction, request, state, changes, previous, validate_all=validate_all)
            return await plan_with_dependent_reads(self._store, self._link_cache, state, plan)
        except _STATE_DEPENDENT_ERRORS as error:
            if await state.is_unchanged(self._store):
                raise _PlanRejectedError(error) from error
            raise _WriteConflictError(state, error) from error

    async def _confirm_rejection(
        self, request: WriteRequest, changes: Sequence[Change], previous: Receipt, error: TracegridError
    ) -> None:
        """Raise _PlanRejectedError if the few of `changes` that `error` concerns are rejected with the same message.

        Another server can change a tree during every attempt to read, plan and verify all of a large request.
        """

        async def plan_selected_changes() -> None:
            async with self._lock_and_read(selected_changes) as state:
                await self._create_plan(request, state, selected_changes, previous, validate_all=True)

        selected_changes = select_changes_for_ids(changes, error.ids)
        if 0 < len(selected_changes) < len(changes):
            try:
                await retry_until_consistent(plan_selected_changes)
            except _PlanRejectedError as rejection:
                if str(rejection.error) == str(error):
                    raise

    async def _execute_plan(
        self, request: WriteRequest, state: ReadState, plan: TransactionPlan, previous: Receipt, progress: WriteProgress
    ) -> Receipt:
        """Commit `plan` and return its receipt, or raise _WriteConflictError."""
        if plan.is_noop and request.is_hold_task:
            await self._require_unchanged(state)
            # Nothing is stored, so the next transaction's receipt condition must use the previous clock.
            return replace(plan.receipt, clock=previous.clock)
        if _LOT_GRAPH_KEY in state.entries:
            # The closure of a source lot can exceed the item limit, so it has no conditions and is validated here.
            await self._require_unchanged(state)
        progress.was_sent = True
        try:
            await self._store.transact_write(plan.operations)
        except ConditionFailed as error:
            raise _WriteConflictError(state) from error
        for root in plan.changed_roots:
            self._on_tree_changed(root)
        if plan.receipt.hold_task_clocks != previous.hold_task_clocks:
            task_key = make_hold_task_key(plan.receipt.clock, request.receipt_id)
            progress.hold_tasks[task_key] = next(
                cast(LedgerEntry, cast(Put, operation).record)
                for operation in plan.operations
                if operation.key == task_key
            )
            progress.lot_keys.update(key for key in state.entries if key == make_lot_key(parse_key(key).subject_id))
        return plan.receipt

    async def _require_unchanged(self, state: ReadState) -> None:
        if not await state.is_unchanged(self._store):
            raise _WriteConflictError(state)

    async def _read_newer_receipt(self, request: WriteRequest, previous: Receipt) -> Receipt | None:
        """Return the stored receipt if an earlier or concurrent attempt has committed more changes than `previous`."""
        stored = await read_receipt(self._store, request.receipt_id)
        if stored is None:
            return None
        if stored.digest != previous.digest:
            raise InvalidArgument(
                f"request_id {request.receipt_id!r} was already used for a different request",
                reason="REQUEST_ID_REUSED",
            )
        return stored if stored.committed_count > previous.committed_count else None


async def _yield_if_large(changes: Sequence[Change]) -> None:
    if len(changes) > MAX_CHANGES_WITHOUT_YIELD:
        await yield_to_other_calls()


def _get_lock_keys(read_set: ReadSet, state: ReadState) -> set[Key]:
    """Return the shared items that the write may update: the roots of its trees, its holds, and PendingHolds."""
    keys: set[Key] = {(id,) for id in state.root_ids}
    return keys.union(map(make_hold_key, read_set.hold_ids), state.entries.keys() & {PENDING_HOLDS_KEY})


def generate_request_id() -> str:
    return str(uuid.uuid4())


def compute_request_digest(context: WriteContext, changes: Sequence[object]) -> bytes:
    """Return the digest that distinguishes a retry from a reuse of its request_id. The input is a stored format."""
    flags = ("override_hold",) if context.override_hold else ()
    content = msgspec.json.encode((context.reason, context.occurred_at, changes, *flags), order="sorted")
    return hashlib.sha256(content).digest()[:16]


async def read_receipt(store: Store, receipt_id: str) -> Receipt | None:
    """Read a receipt, and wait until the other items of its transaction are visible, which can be later."""
    (entry,) = await store.transact_get([(LEDGER, make_receipt_key(receipt_id))])
    if entry is None:
        return None
    receipt = decode_entry(entry, Receipt)
    items: list[tuple[Table[Any], Key]] = [(COMPONENTS, (id,)) for id in receipt.component_ids]
    await transact_get_many(store, items + [(LEDGER, key) for key in receipt.entry_keys])
    return receipt


def _describe_partial_commit(error: Exception, previous: Receipt) -> Exception:
    """Return `error`, with instructions to resume if earlier transactions of the request are committed."""
    if isinstance(error, TracegridError) and previous.committed_count:
        return type(error)(
            f"{error}. Earlier changes are committed: retry with the same request_id to resume",
            reason=error.reason,
            ids=error.ids,
        )
    return error
