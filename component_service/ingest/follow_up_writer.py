"""Executes the staged writes that follow the creation of components: corrections, link histories, and then holds.

They are ordinary changes. One that the store rejects is reported as a difference, and the others are still written.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import batched, groupby
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from common.concurrency import map_in_batches
from common.errors import Aborted, AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied
from common.server.auth import require_write_scope
from common.store import Store
from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.components import AttachComponent, RemoveComponent, UpdateComponent
from component_service.commands.holds import PlaceHold, ReconcileHold, ReleaseComponent, scrap_component
from component_service.commands.lots import AddComponentToLot, CreateLot
from component_service.commands.read_set import ReadSet
from component_service.commands.writer import read_receipt
from component_service.domain.timestamps import MAX_TIME
from component_service.ingest.differences import IMPORT_REASON
from component_service.ingest.row_validation import RowHold
from component_service.ingest.staging import StagingDatabase
from component_service.ingest.writer import ImportWriter

_HOLD_INTERLOCK_REASONS = "COMPONENT_HELD", "COMPONENT_SCRAPPED"

_decode_value_change = msgspec.msgpack.Decoder(UpdateComponent | AddComponentToLot).decode

# At one event time, the links that started earlier end first. An empty link starts and ends before the next starts.
_LINK_STEPS = """
    SELECT row_number, id, parent_id, slot, iif(is_end, until, since) AS time, is_end FROM link_steps
    ORDER BY time, NOT (is_end AND since < until), until != since, iif(until = since, row_number, 0), is_end, rowid
"""


class _Step(NamedTuple):
    row_number: int
    id: str
    change: Change
    occurred_at: int | None = None
    reason: str = IMPORT_REASON
    override_hold: bool = False


class _ScrapComponent(Change, frozen=True):
    """Unlike RemoveComponent, it keeps the link: the descendants of a scrapped assembly are still inside it."""

    id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        scrap_component(builder, self.id)


class _StartImport(Change, frozen=True):
    """Writes only its receipt, whose clock tells a later run which components this import has created."""

    def declare_reads(self, read_set: ReadSet) -> None:
        pass

    def apply_to(self, builder: TransactionBuilder) -> None:
        pass


async def compute_start_request_id(staging: StagingDatabase) -> str:
    """Return an id that is equal for imports with the same ended links and holds, or "" if there are none."""
    digest = hashlib.sha256()
    for table in "history_links", "holds":
        async for page in staging.iter_pages(f"SELECT * FROM {table}"):
            digest.update(msgspec.msgpack.encode(page))
    return f"import-{digest.hexdigest()}" if staging.has_ended_links or staging.has_holds else ""


async def read_start_clock(store: Store, start_request_id: str) -> int:
    """Return the clock at which the same import first started, or MAX_TIME if it never did."""
    receipt = await read_receipt(store, start_request_id) if start_request_id else None
    return receipt.clock if receipt else MAX_TIME


class FollowUpWriter:
    def __init__(self, staging: StagingDatabase, store: Store, writer: ImportWriter) -> None:
        self._staging, self._store, self._writer = staging, store, writer

    async def record_start(self, start_request_id: str) -> None:
        if start_request_id:
            context = replace(self._writer.create_context(), request_id=start_request_id)
            await self._writer.execute_with_retry(context, [_StartImport()])

    async def write_steps(self) -> None:
        """Links precede lots and holds, so that few of them override a hold."""
        staging = self._staging
        async for page in staging.iter_pages(_LINK_STEPS):
            for stage in _group_independent_links(page):
                await self._write_concurrently(stage)
        async for page in staging.iter_pages("SELECT * FROM value_steps"):
            changes = [(int(row_number), _decode_value_change(change)) for row_number, change in page]
            await self._write_concurrently([_Step(row_number, change.id, change) for row_number, change in changes])
        async for page in staging.iter_pages("SELECT * FROM hold_steps ORDER BY hold_id, rowid"):
            rows_by_hold: defaultdict[RowHold, list[tuple[int, str]]] = defaultdict(list)
            for row_number, id, *hold in page:
                rows_by_hold[RowHold(*hold)].append((int(row_number), id))
            await map_in_batches(lambda entry: self._write_hold(*entry), list(rows_by_hold.items()))

    async def _write_hold(self, hold: RowHold, rows: Sequence[tuple[int, str]]) -> None:
        """Place the hold under its exported id, unless the store has it. A released hold stays released."""
        if not hold.is_scrap:
            context = self._writer.create_context(hold.reason, hold.placed_at)
            lot_changes = [CreateLot(hold.lot_id)] if hold.lot_id else []
            with suppress(AlreadyExists):
                await self._writer.execute_with_retry(context, [*lot_changes, PlaceHold(hold.hold_id, hold.lot_id)])
        steps = [
            _Step(
                row_number,
                id,
                _ScrapComponent(id) if hold.is_scrap else ReconcileHold(id, hold.hold_id, is_selected=True),
                hold.placed_at,
                hold.reason,
            )
            for row_number, id in rows
        ]
        for batch in batched(steps, self._writer.rows_per_write, strict=False):
            await self._write_batch(batch)
        # A release follows the hold, so that the history has both, as in the exported store.
        if hold.is_released:
            await self._write_concurrently(
                [_Step(number, id, ReleaseComponent(id, hold.hold_id)) for number, id in rows]
            )

    async def _write_concurrently(self, steps: Sequence[_Step]) -> None:
        """A write has one event time, so only consecutive steps with the same time share one."""
        groups = (group for _, group in groupby(steps, attrgetter("occurred_at")))
        batches = [batch for group in groups for batch in batched(group, self._writer.rows_per_write, strict=False)]
        await map_in_batches(self._write_batch, batches)

    async def _write_batch(self, steps: Sequence[_Step]) -> None:
        """If the write is rejected, bisect its uncommitted steps to find the cause."""
        context = self._writer.create_context(steps[0].reason, steps[0].occurred_at)
        context = replace(context, override_hold=steps[0].override_hold)
        try:
            if context.override_hold:
                require_write_scope("attach a held component")
            await self._writer.execute_with_retry(context, [step.change for step in steps])
        except (Aborted, FailedPrecondition, InvalidArgument, NotFound, PermissionDenied) as error:
            if len(steps) == 1 and error.reason in _HOLD_INTERLOCK_REASONS and not steps[0].override_hold:
                # The link is a fact. Recording it makes the shipping gate block the parent too.
                await self._write_batch([steps[0]._replace(override_hold=True)])
                return
            if len(steps) == 1:
                self._staging.add_difference(steps[0].id, f"could not be written: {error}", steps[0].row_number)
                return
            receipt = await read_receipt(self._store, context.request_id)
            remaining_steps = steps[receipt.committed_count if receipt else 0 :]
            middle_index = len(remaining_steps) // 2
            for half in filter(None, (remaining_steps[:middle_index], remaining_steps[middle_index:])):
                await self._write_batch(half)


def _group_independent_links(rows: Iterable[tuple[str, str, str, str, int, bool]]) -> list[list[_Step]]:
    """Split `rows` into stages, such that the steps of one component or one slot are in successive stages."""
    stages: list[list[_Step]] = []
    stage_counts: dict[object, int] = {}
    for row_number, id, parent_id, slot, time, is_end in rows:
        keys = [id, (parent_id, slot)] if slot else [id]
        stage_index = max(stage_counts.get(key, 0) for key in keys)
        stage_counts |= dict.fromkeys(keys, stage_index + 1)
        if stage_index == len(stages):
            stages.append([])
        change = RemoveComponent(id, parent_id) if is_end else AttachComponent(id, parent_id, slot)
        stages[stage_index].append(_Step(int(row_number), id, change, time))
    return stages
