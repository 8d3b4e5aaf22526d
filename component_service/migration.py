"""The component store's schema, and its migration from format 1 to format 2."""

from contextlib import suppress
from functools import partial
from itertools import batched

import structlog

from common.cache import Cache
from common.concurrency import map_in_batches
from common.errors import Aborted, InvalidArgument
from common.store import Absent, ConditionFailed, Delete, Equal, Operation, Put, Store, Update
from common.store.schema import Schema
from component_service.commands.components import UpdateComponent
from component_service.commands.writer import TransactionWriter, WriteProgress, generate_request_id
from component_service.domain.holds import SCRAP_HOLD_PREFIX, add_pending_request
from component_service.domain.ledger_entries import (
    AuditEntry,
    EndedLinkEntry,
    HoldState,
    HoldTask,
    IndexEntry,
    LotEvent,
    LotState,
    WriteContext,
    decode_entry,
    encode_entry,
)
from component_service.domain.ledger_keys import (
    LOT_GRAPH_ID,
    PENDING_HOLDS_KEY,
    EntryKind,
    SubjectKind,
    make_hold_key,
    make_hold_task_key,
    make_lot_index_key,
    make_open_hold_key,
    parse_entry_key,
    parse_hold_task_clock,
)
from component_service.domain.limits import MAX_COMPONENTS_PER_GET
from component_service.domain.links import LinkLedger
from component_service.domain.lot_events import compute_last_event_times
from component_service.domain.records import COMPONENTS, LEDGER, ComponentRecord, LedgerEntry
from component_service.domain.updates import decode_updates, find_overwritten_update
from component_service.storage.components import get_component, get_components
from component_service.storage.consistency import InconsistentReadError
from component_service.storage.holds import decode_pending_holds, iter_listed_components
from component_service.storage.ledger import ChildLinkCache, read_lot_closure, read_sequenced_entries

FORMAT_1_HOLD_TASKS_SUBJECT = "follow-ups"
RESTORED_UPDATE_REASON = "restored by the migration: an older update had overwritten it"
MIN_VERSION_WITH_TWO_UPDATES = 3

log = structlog.get_logger()


async def _shard_hold_tasks(store: Store) -> None:
    """Move each task to its shard, and add its holds to PendingHolds, in one transaction."""
    while entries := await store.query(LEDGER.query(FORMAT_1_HOLD_TASKS_SUBJECT)):
        for entry in entries:
            with suppress(ConditionFailed):  # a concurrent migration; the next query shows what remains
                await store.transact_write(await _plan_task_move(store, entry))


async def _plan_task_move(store: Store, entry: LedgerEntry) -> list[Operation]:
    task, clock = decode_entry(entry, HoldTask), parse_hold_task_clock(entry.key)
    lots = (await read_lot_closure(store, task.hold_lot_ids)).values()
    hold_ids = task.hold_ids.union(*[decode_entry(lot, LotState).holds for lot in lots if lot])
    operations: list[Operation] = [Delete(LEDGER, LEDGER.get_key(entry), Equal("clock", entry.clock))]
    if hold_ids:
        task.is_registered = True
        stored = await store.get(LEDGER, PENDING_HOLDS_KEY)
        pending = decode_pending_holds(stored)
        add_pending_request(pending, task.receipt_id, clock, hold_ids)
        pending_entry = encode_entry(PENDING_HOLDS_KEY, stored.clock + 1 if stored else clock, pending)
        operations.append(Put(LEDGER, pending_entry, Equal("clock", stored.clock) if stored else Absent()))
    return [*operations, Put(LEDGER, encode_entry(make_hold_task_key(clock, task.receipt_id), entry.clock, task))]


async def _index_lots_and_holds(store: Store) -> None:
    async for entries in store.iter_pages(LEDGER):
        await _index_lots(store, entries)
        keys = [key for key in map(parse_entry_key, entries) if key.entry_kind is EntryKind.STATE]
        hold_ids = [key.subject_id for key in keys if key.subject_kind is SubjectKind.HOLD]
        await map_in_batches(
            partial(_index_hold, store), [id for id in hold_ids if not id.startswith(SCRAP_HOLD_PREFIX)]
        )


async def _index_lots(store: Store, entries: list[LedgerEntry]) -> None:
    """Add each lot that has one of `entries` to the index of lots."""
    clocks_by_lot_id = {
        key.subject_id: entry.clock
        for entry in entries
        if (key := parse_entry_key(entry)).subject_kind is SubjectKind.LOT and key.subject_id != LOT_GRAPH_ID
    }
    index_entries = [
        encode_entry(make_lot_index_key(id), clock, IndexEntry()) for id, clock in clocks_by_lot_id.items()
    ]
    await map_in_batches(store.write, [Put(LEDGER, entry) for entry in index_entries])


async def _index_hold(store: Store, hold_id: str) -> None:
    """If the hold is open, count its components and add it to the index of open holds."""
    key = make_hold_key(hold_id)
    while (entry := await store.get(LEDGER, key)) and not (hold := decode_entry(entry, HoldState)).release_context:
        listed_ids = {id async for ids in iter_listed_components(store, hold_id, hold) for id in ids}
        hold.component_count = 0
        for batch in batched(listed_ids, MAX_COMPONENTS_PER_GET, strict=False):
            components = (await get_components(store, batch)).values()
            hold.component_count += sum(hold_id in component.holds for component in components if component)
        with suppress(ConditionFailed):  # the hold has changed, so it is counted again
            state_put = Put(LEDGER, encode_entry(key, entry.clock + 1, hold), Equal("clock", entry.clock))
            index_put = Put(LEDGER, encode_entry(make_open_hold_key(hold_id), entry.clock, IndexEntry()))
            await store.transact_write([state_put, index_put])
            return


async def _restore_overwritten_updates(store: Store) -> None:
    """Format 1 applied updates in their order of arrival. Repeat each one that an older update overwrote."""
    shard_count = int(SCHEMA.default_settings["shards"])  # only a new link uses it, and an update creates none
    writer = TransactionWriter(store, ChildLinkCache(store, Cache(0)), shard_count)
    async for page in store.iter_pages(COMPONENTS):
        await map_in_batches(
            partial(_restore_component, store, writer),
            [component for component in page if component.version >= MIN_VERSION_WITH_TWO_UPDATES],
        )


async def _restore_component(store: Store, writer: TransactionWriter, component: ComponentRecord) -> None:
    while True:
        (entries,) = await read_sequenced_entries(store, AuditEntry, [component])
        if (overwritten := find_overwritten_update(component, decode_updates(entries))) is None:
            return
        time, update = overwritten
        context = WriteContext(generate_request_id(), reason=RESTORED_UPDATE_REASON, occurred_at=time)
        change = UpdateComponent(component.id, update.type, update.set, tuple(update.unset), str(component.version))
        try:
            with suppress(Aborted):  # a concurrent write changed the component, so it is evaluated again
                await writer.commit_changes(context, [change], b"", WriteProgress())
        except InvalidArgument as error:  # the attributes would exceed their limit
            log.warning("an overwritten update was not restored", id=component.id, cause=str(error))
            return
        component = await get_component(store, component.id)


async def _store_void_times(store: Store) -> None:
    """Format 1 stored no time of a void in the component's record, so a late message would be treated as in order."""
    async for entries in store.iter_pages(LEDGER):
        ids = {parse_entry_key(entry).subject_id for entry in entries if _has_void(entry)}
        await map_in_batches(partial(_store_component_void_times, store), ids)


def _has_void(entry: LedgerEntry) -> bool:
    key = parse_entry_key(entry)
    if key.subject_kind is not SubjectKind.COMPONENT:
        return False
    if key.entry_kind is EntryKind.AUDIT:
        return any(isinstance(event, LotEvent) and event.void for event in decode_entry(entry, AuditEntry).events)
    return key.entry_kind is EntryKind.ENDED_LINK and decode_entry(entry, EndedLinkEntry).end.void


async def _store_component_void_times(store: Store, id: str) -> None:
    while component := await store.get(COMPONENTS, (id,)):
        try:
            (link_entries,) = await read_sequenced_entries(store, EndedLinkEntry, [component])
            (audit_entries,) = await read_sequenced_entries(store, AuditEntry, [component])
        except InconsistentReadError:  # a restore lost an entry, which `check --repair` corrects afterwards
            return
        ledger = LinkLedger(component, [(entry.clock, decode_entry(entry, EndedLinkEntry)) for entry in link_entries])
        end_times = [scan.repeats_until + 1 for scan in ledger.scans.values() if scan.repeats_until is not None]
        fields = {"detached_at": max([component.detached_at, *end_times])}
        if lot_times := compute_last_event_times(component, audit_entries):
            fields["lots_updated_at"] = max(lot_times.values())
        with suppress(ConditionFailed):  # the component has changed, so it is evaluated again
            await store.write(Update(COMPONENTS, (id,), fields, Equal("clock", component.clock)))
            return


SCHEMA = Schema(
    "components",
    2,
    (COMPONENTS, LEDGER),
    default_settings={"shards": "4"},
    migrations={2: (_shard_hold_tasks, _index_lots_and_holds, _restore_overwritten_updates, _store_void_times)},
)
