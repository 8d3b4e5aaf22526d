"""Copies the store, evaluates the rules for every CheckTarget, and confirms each violation.

With `repair`, it then repairs the violations and scans again.
"""

import heapq
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress

from common.concurrency import map_in_batches, yield_to_event_loop
from common.errors import FailedPrecondition
from common.retry import Backoff
from common.store import ConditionFailed, Store
from component_service.commands.change import Change
from component_service.commands.coordinator import WriteCoordinator
from component_service.commands.writer import generate_request_id
from component_service.domain.ledger_entries import WriteContext
from component_service.domain.ledger_keys import HOLD_TASK_SUBJECTS
from component_service.domain.records import COMPONENTS, LEDGER
from component_service.integrity.component_rules import (
    find_component_violations,
    find_snapshot_violations,
    record_component_reads,
)
from component_service.integrity.hold_rules import find_hold_violations, find_lot_violations
from component_service.integrity.pending_hold_rules import find_pending_request_violations
from component_service.integrity.refresh import refresh_replica
from component_service.integrity.replica import CheckTarget, Replica, TargetKind, open_replica
from component_service.integrity.violations import REPAIR_REASON, RepairStage, Violation
from component_service.storage.slot_index import reset_slot_index
from tracegrid.components.v1.components_pb2 import CheckComponentsResponse, Problem

MAX_REPAIR_ROUNDS = 7  # a repair can cause another violation, such as stale paths under a component that it detaches
MAX_REFRESHES_WITHOUT_BACKOFF = 4
MAX_MESSAGES_PER_PROBLEM = 5
COMPONENTS_PER_PROGRESS_MESSAGE = 5000


async def check_integrity(
    store: Store, coordinator: WriteCoordinator, shard_count: int, principal: str, *, repair: bool
) -> AsyncGenerator[CheckComponentsResponse]:
    """Yield progress, and one problem per inconsistent target. Repairs are attributed to `principal`."""
    reported_targets: set[CheckTarget] = set()
    checked_count = 0
    if repair:
        await reset_slot_index(store)  # after a restore, it may not match the ledger
    for remaining_rounds in range(MAX_REPAIR_ROUNDS if repair else 0, -1, -1):
        with open_replica() as replica:
            scan = IntegrityScan(store, replica, shard_count)
            async with aclosing(scan.iter_violation_pages()) as pages:
                async for page in pages:
                    problems = [
                        _build_problem(target, page[target]) for target in page if target not in reported_targets
                    ]
                    reported_targets.update(page)
                    if problems or scan.component_count >= checked_count + COMPONENTS_PER_PROGRESS_MESSAGE:
                        checked_count = max(checked_count, scan.component_count)
                        yield CheckComponentsResponse(
                            checked=checked_count, faulty=len(reported_targets), problems=problems
                        )
            checked_count = max(checked_count, scan.component_count)
            hold_tasks = [entry for subject in HOLD_TASK_SUBJECTS for entry in replica.list_entries(subject)]
            if not remaining_rounds:
                break
            if scan.inconsistent_targets:
                await scan.repair_violations(coordinator, principal)
            elif hold_tasks:
                # A pending task suppresses hold violations, so the next scan can find more.
                await map_in_batches(coordinator.resume_hold_task, hold_tasks)
            else:
                break
    repaired_count = len(reported_targets) - len(scan.inconsistent_targets)
    yield CheckComponentsResponse(checked=checked_count, faulty=len(reported_targets), repaired=repaired_count)


def _build_problem(target: CheckTarget, violations: list[Violation]) -> Problem:
    messages = [violation.message for violation in violations[:MAX_MESSAGES_PER_PROBLEM]]
    return Problem(id=target.id, message="; ".join(messages))


class IntegrityScan:
    """One pass over the store, and the repair of the violations that it finds."""

    def __init__(self, store: Store, replica: Replica, shard_count: int) -> None:
        self._store, self._replica, self._shard_count = store, replica, shard_count
        self.component_count = 0
        self.inconsistent_targets: list[tuple[RepairStage, CheckTarget]] = []
        """Each target with a violation, and the stage of its first violation."""

    async def iter_violation_pages(self) -> AsyncGenerator[dict[CheckTarget, list[Violation]]]:
        """Copy the store to the replica, and yield the confirmed violations of each page of targets."""
        async for components in self._store.iter_pages(COMPONENTS):
            self._replica.add_components(components)
        async for entries in self._store.iter_pages(LEDGER):
            self._replica.add_entries(entries)
        for targets in self._iter_suspect_pages():
            page = {target: violations for target in targets if (violations := await self._confirm_violations(target))}
            self.inconsistent_targets += [(violations[0].stage, target) for target, violations in page.items()]
            yield page
            await yield_to_event_loop()

    async def repair_violations(self, coordinator: WriteCoordinator, principal: str) -> None:
        """Repair in RepairStage order. If a repair does not change a target's violations, the next round retries it."""
        queue = sorted(self.inconsistent_targets)
        while queue:
            stage, target = heapq.heappop(queue)
            parent_id = self._get_parent_id(target)
            violations, previous_violations = await self._confirm_violations(target), None
            while violations and violations[0].stage <= stage and violations != previous_violations:
                await self._apply_repair(violations[0], coordinator, principal)
                violations, previous_violations = await self._confirm_violations(target), violations
            if violations and violations != previous_violations:
                heapq.heappush(queue, (violations[0].stage, target))
            # Repairs before the LINKS stage bypass TransactionWriter, and so do not update the parent's aggregates.
            was_written_directly = previous_violations is not None and stage < RepairStage.LINKS
            if parent_id and was_written_directly:
                heapq.heappush(queue, (RepairStage.AGGREGATES, CheckTarget(TargetKind.COMPONENT, parent_id)))

    def _iter_suspect_pages(self) -> Iterator[list[CheckTarget]]:
        """Yield every target of the other kinds, and then the components that violate a rule in the replica."""
        replica = self._replica
        for kind in TargetKind.HOLD, TargetKind.LOT, TargetKind.REQUEST, TargetKind.SNAPSHOT:
            yield from replica.iter_target_pages(kind)
        for summaries in replica.iter_summary_pages():
            replica.start_read_set()
            replica.pending_hold_tasks = []
            self.component_count += len(summaries)
            yield [
                CheckTarget(TargetKind.COMPONENT, summary.id)
                for summary in summaries
                if find_component_violations(replica, summary, self._shard_count)
            ]

    async def _apply_repair(self, violation: Violation, coordinator: WriteCoordinator, principal: str) -> None:
        with suppress(ConditionFailed, FailedPrecondition):
            if isinstance(violation.repair, Change):
                context = WriteContext(generate_request_id(), principal, REPAIR_REASON)
                await coordinator.execute_write(context, [violation.repair])
            else:
                for operation in violation.repair:
                    await self._store.write(operation)

    async def _confirm_violations(self, target: CheckTarget) -> list[Violation]:
        """Evaluate the rules and refresh their read set, until there is no violation or the read set is unchanged."""
        backoff, refresh_count = Backoff(), 0
        self._replica.pending_hold_tasks = []
        while self._evaluate_rules(target):
            if not await refresh_replica(self._store, self._replica, self._replica.read_set):
                return self._evaluate_rules(target)  # the refresh may have read a hold task that suppresses a violation
            refresh_count += 1
            if refresh_count > MAX_REFRESHES_WITHOUT_BACKOFF:
                await backoff.wait(f"{target.id!r} kept changing while it was checked: stop its writers, and retry")
        return []

    def _evaluate_rules(self, target: CheckTarget) -> list[Violation]:
        self._replica.start_read_set()
        match target.kind:
            case TargetKind.COMPONENT:
                summary = self._replica.get_summary(target.id)
                record_component_reads(self._replica, summary)
                return find_component_violations(self._replica, summary, self._shard_count)
            case TargetKind.HOLD:
                return list(find_hold_violations(self._replica, target.id))
            case TargetKind.REQUEST:
                return list(find_pending_request_violations(self._replica, target.id))
            case TargetKind.SNAPSHOT:
                return list(find_snapshot_violations(self._replica, target.id))
            case TargetKind.LOT:
                return list(find_lot_violations(self._replica, target.id))

    def _get_parent_id(self, target: CheckTarget) -> str | None:
        component = self._replica.get_component(target.id) if target.kind is TargetKind.COMPONENT else None
        return component.parent_id if component else None
