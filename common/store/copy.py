"""Copying a complete store, between any two backends, one page at a time."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from common.concurrency import gather_or_cancel
from common.errors import Aborted, DataLoss, FailedPrecondition, InvalidArgument, NotFound
from common.retry import retry_bulk_write
from common.store import Absent, ConditionFailed, MissingTable, Put, Record, Store, Table, open_store
from common.store.location import may_exist, normalize_location
from common.store.schema import (
    METADATA_TABLE,
    Schema,
    SchemaMetadata,
    initialize_store,
    read_metadata,
    read_usable_metadata,
)

type ProgressCallback = Callable[[str, int], None]
"""Receives a description of the current phase, and the number of items that the phase has processed."""

_encode_record = msgspec.msgpack.Encoder(order="deterministic").encode  # DynamoDB does not preserve a map's order


class TableDigest(NamedTuple):
    """An order-independent digest of a table's items."""

    item_count: int = 0
    hash_sum: int = 0

    def add_records(self, records: Sequence[Record]) -> TableDigest:
        hash_sum = sum(map(xxh3_128_intdigest, map(_encode_record, records)))
        return TableDigest(self.item_count + len(records), self.hash_sum + hash_sum)


type DigestsByTable = dict[Table[Any], TableDigest]


async def copy_store(
    source: str, target: str, schemas: Sequence[Schema], on_progress: ProgressCallback = lambda *_: None
) -> dict[str, int]:
    """Copy `source` to `target`, and return the item count of each table. Services that `source` lacks are skipped.

    Every service is marked as unfinished before the first item is copied, and until all services are verified.
    The source is never modified. If it has an older format, the target is migrated afterwards.
    """
    source_location = normalize_location(source)
    if source_location == normalize_location(target):
        raise InvalidArgument(f"the source and the target are the same store, {source_location}")
    async with AsyncExitStack() as stack:
        copies = []
        for schema in schemas:
            if not may_exist(source, schema.service):
                continue
            source_store = await stack.enter_async_context(open_store(source, schema.service))
            if metadata := await read_usable_metadata(source_store, schema):
                target_store = await stack.enter_async_context(open_store(target, schema.service))
                copies.append(_ServiceCopy(schema, source_store, target_store, metadata, source_location, on_progress))
        if not copies:
            raise NotFound(f"there is no store at {source}")

        target_metadata = [await read_metadata(copy.target, copy.schema) for copy in copies]
        is_rerun = any(metadata and metadata.copying_from == source_location for metadata in target_metadata)
        for copy, metadata in zip(copies, target_metadata, strict=True):
            await copy.validate_target(metadata, is_rerun=is_rerun)
        for copy, metadata in zip(copies, target_metadata, strict=True):
            await copy.mark_unfinished(metadata)
        digests_by_service = [await copy.copy_tables(is_rerun=is_rerun) for copy in copies]
        for copy, digests in zip(copies, digests_by_service, strict=True):
            await copy.verify_tables(digests)
        for copy in copies:
            await copy.target.write(Put(METADATA_TABLE, copy.source_metadata))
        for copy in copies:
            await initialize_store(copy.target, copy.schema)
    return {table.name: digest.item_count for digests in digests_by_service for table, digest in digests.items()}


@dataclass(frozen=True)
class _ServiceCopy:
    """The copy of one service's tables."""

    schema: Schema
    source: Store
    target: Store
    source_metadata: SchemaMetadata
    source_location: str
    on_progress: ProgressCallback

    async def validate_target(self, target_metadata: SchemaMetadata | None, *, is_rerun: bool) -> None:
        if target_metadata and target_metadata.copying_from:
            if target_metadata.copying_from != self.source_location:
                raise FailedPrecondition(
                    f"the target contains an unfinished copy of another store, {target_metadata.copying_from}"
                )
            return
        if target_metadata and target_metadata.settings != self.source_metadata.settings:
            raise FailedPrecondition(
                f"the target's {target_metadata.service} tables were created with {_format_settings(target_metadata)}, "
                f"and the source's with {_format_settings(self.source_metadata)}: "
                "copy to a new store, which needs no `tracegrid init`"
            )
        for table in (*self.schema.tables, *await self.schema.list_dynamic_tables(self.source)):
            if await _is_empty(self.target, table):
                continue
            # The previous run may have been interrupted after it marked this service as finished, but before the next.
            if not (is_rerun and await self._is_identical(table)):
                raise FailedPrecondition(f"the target is not empty: its table {table.name} has items")

    async def mark_unfinished(self, target_metadata: SchemaMetadata | None) -> None:
        await self.target.create_table(METADATA_TABLE)
        unfinished_metadata = replace(self.source_metadata, copying_from=self.source_location)
        try:
            await self.target.write(Put(METADATA_TABLE, unfinished_metadata, None if target_metadata else Absent()))
        except ConditionFailed:
            raise Aborted("another process has just initialized the target") from None

    async def copy_tables(self, *, is_rerun: bool) -> DigestsByTable:
        await gather_or_cancel(map(self.target.create_table, self.schema.tables))
        if is_rerun:
            target_tables = set(await self.schema.list_dynamic_tables(self.target))
            for table in target_tables.difference(await self.schema.list_dynamic_tables(self.source)):
                await self.target.drop_table(table)
        digests = {table: await self._copy_table(table, is_rerun) for table in self.schema.tables}
        # List them from the target's copy, because the source's list may have changed since it was copied.
        for table in await self.schema.list_dynamic_tables(self.target):
            await self.target.create_table(table)
            digests[table] = await self._copy_table(table, is_rerun)
        return digests

    async def verify_tables(self, copied_digests: DigestsByTable) -> None:
        """Scan both stores again. If the source's digests are unchanged, the copy is a point-in-time snapshot."""
        for table, copied_digest in copied_digests.items():
            source_digest, target_digest = await gather_or_cancel(
                self._compute_digest(store, table) for store in (self.source, self.target)
            )
            if source_digest != copied_digest:
                raise Aborted(f"the source's table {table.name} changed: stop its writers, and run this copy again")
            if target_digest != copied_digest:
                raise DataLoss(f"the target's table {table.name} differs: stop its servers, and run this copy again")

    async def _copy_table(self, table: Table[Any], is_rerun: bool) -> TableDigest:
        if is_rerun:
            await self._delete_stale_items(table)
        digest = TableDigest()
        async for records in self.source.iter_pages(table):
            digest = digest.add_records(records)
            if is_rerun:  # skip unchanged records, because a read costs a fraction of a write
                target_records = await self.target.get_many(table, [table.get_key(record) for record in records])
                records = [record for record, stored in zip(records, target_records, strict=True) if record != stored]
            await retry_bulk_write(partial(self.target.put_many, table, records))
            self.on_progress(f"Copying {table.name}", digest.item_count)
        return digest

    async def _delete_stale_items(self, table: Table[Any]) -> None:
        """Delete the target's items that no longer exist in the source."""
        async for records in self.target.iter_pages(table):
            keys = [table.get_key(record) for record in records]
            source_records = await self.source.get_many(table, keys)
            stale_keys = [key for key, record in zip(keys, source_records, strict=True) if not record]
            await self.target.delete_many(table, stale_keys)

    async def _is_identical(self, table: Table[Any]) -> bool:
        return await self._compute_digest(self.source, table) == await self._compute_digest(self.target, table)

    async def _compute_digest(self, store: Store, table: Table[Any]) -> TableDigest:
        digest = TableDigest()
        async for records in store.iter_pages(table):
            digest = digest.add_records(records)
            if store is self.target:
                self.on_progress(f"Verifying {table.name}", digest.item_count)
        return digest


async def _is_empty(store: Store, table: Table[Any]) -> bool:
    with suppress(MissingTable):
        async for _ in store.iter_pages(table):
            return False
    return True


def _format_settings(metadata: SchemaMetadata) -> str:
    return ", ".join(f"{name} = {value}" for name, value in metadata.settings.items())
