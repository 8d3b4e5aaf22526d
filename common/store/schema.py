"""A service's tables, the format version and settings that are stored with them, and format migrations."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from common.concurrency import gather_or_cancel
from common.errors import FailedPrecondition
from common.store import Absent, ConditionFailed, Equal, MissingTable, Put, Record, Store, Table, open_store
from common.store.location import is_embedded


class SchemaMetadata(Record, frozen=True):
    """Written last by `initialize_store`, so its presence also means that all the service's tables exist."""

    service: str = msgspec.field(name="Service")
    version: int = msgspec.field(name="Version")
    settings: dict[str, str] = msgspec.field(name="Settings")
    copying_from: str | None = msgspec.field(default=None, name="CopyingFrom")
    """The source's location, while a copy into this store is unfinished."""


METADATA_TABLE = Table("meta", SchemaMetadata, ("service",))


type MigrationStep = Callable[[Store], Awaitable[None]]
"""Converts stored data to the next format.

The stored version increases only after the last step, so an interrupted migration runs every step again. Another
process may also finish the migration first, and start to write. A step must therefore be idempotent, and must not
overwrite an item that has changed since the step read it.
"""


async def _list_no_tables(store: Store) -> Sequence[Table[Any]]:
    return ()


@dataclass(frozen=True)
class Schema:
    service: str
    version: int
    tables: Sequence[Table[Any]]
    default_settings: Mapping[str, str] = field(default_factory=dict)
    """Defaults for the settings that are immutable once the tables are created."""
    list_dynamic_tables: Callable[[Store], Awaitable[Sequence[Table[Any]]]] = _list_no_tables
    """Lists the tables that were created after initialization, by loading data."""
    migrations: Mapping[int, Sequence[MigrationStep]] = field(default_factory=dict)
    """For each format version, the steps that convert the previous version to it, in order."""


async def initialize_store(store: Store, schema: Schema, settings: Mapping[str, str] | None = None) -> None:
    """Create the missing tables and metadata, and migrate an older format. Idempotent, and safe to run concurrently."""
    await read_usable_metadata(store, schema)  # raises before modifying a store that is newer or partially copied
    await gather_or_cancel(store.create_table(table) for table in (METADATA_TABLE, *schema.tables))
    metadata = SchemaMetadata(schema.service, schema.version, {**schema.default_settings, **(settings or {})})
    with suppress(ConditionFailed):
        await store.write(Put(METADATA_TABLE, metadata, Absent()))
    await _migrate_store(store, schema)
    stored_settings = await read_settings(store, schema)
    for name, requested_value in (settings or {}).items():
        if (stored_value := stored_settings.get(name)) != requested_value:
            raise FailedPrecondition(f"the store was created with {name} = {stored_value}, which cannot change")


async def _migrate_store(store: Store, schema: Schema) -> None:
    while (metadata := await read_usable_metadata(store, schema)) and metadata.version < schema.version:
        for run_step in schema.migrations.get(metadata.version + 1, ()):
            await run_step(store)
        migrated_metadata = replace(metadata, version=metadata.version + 1)
        with suppress(ConditionFailed):  # another process finished first
            await store.write(Put(METADATA_TABLE, migrated_metadata, Equal("version", metadata.version)))


async def read_settings(store: Store, schema: Schema) -> dict[str, str]:
    """Return the stored settings. Raise FailedPrecondition unless the store is initialized, usable and migrated."""
    metadata = await read_usable_metadata(store, schema)
    if metadata is None:
        raise FailedPrecondition(f"the store has no {schema.service} tables: check its name, or run `tracegrid init`")
    if metadata.version < schema.version:
        raise FailedPrecondition(
            f"the store's {schema.service} data has format {metadata.version}, and this release needs "
            f"{schema.version}: stop the older release's servers, and run `tracegrid init` to migrate it"
        )
    return metadata.settings


@asynccontextmanager
async def open_initialized_store(location: str, schema: Schema) -> AsyncGenerator[Store]:
    """Open a usable store. A SQLite store is created or migrated as needed. On DynamoDB, only `init` does either."""
    async with open_store(location, schema.service) as store:
        metadata = await read_usable_metadata(store, schema)
        if metadata is None or metadata.version < schema.version:
            if is_embedded(location):
                await initialize_store(store, schema)
            await read_settings(store, schema)
        yield store


async def read_usable_metadata(store: Store, schema: Schema) -> SchemaMetadata | None:
    """Like `read_metadata`, but also raise FailedPrecondition if the store is an unfinished copy."""
    metadata = await read_metadata(store, schema)
    if metadata is not None and metadata.copying_from:
        raise FailedPrecondition(
            f"the store is an unfinished copy of {metadata.copying_from}: run the same `tracegrid copy` to finish it"
        )
    return metadata


async def read_metadata(store: Store, schema: Schema) -> SchemaMetadata | None:
    """Return None if the store is not initialized. Raise FailedPrecondition if its version exceeds `schema.version`."""
    try:
        metadata = await store.get(METADATA_TABLE, (schema.service,))
    except MissingTable:
        return None
    if metadata is not None and metadata.version > schema.version:
        raise FailedPrecondition(
            f"the store's {schema.service} data has format {metadata.version}, "
            f"and this release reads up to {schema.version}: upgrade Tracegrid"
        )
    return metadata
