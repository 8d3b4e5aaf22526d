"""GetLineage. One batch get reads the ids in a component's `path`, which is valid if no link on it is newer."""

from contextlib import suppress
from typing import NamedTuple

from common.cache import CacheNamespace, SharedCache
from common.store import Store
from component_service.domain.links import Link
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST
from component_service.queries.ancestry import read_ancestry
from component_service.queries.metrics import INDEX_FALLBACKS
from component_service.queries.responses import fill_component
from component_service.storage.components import (
    ComponentsById,
    get_ancestor_path,
    get_component,
    get_components,
    load_ancestors,
)
from component_service.storage.consistency import InconsistentReadError, retry_until_consistent
from component_service.storage.versions import read_records_at
from tracegrid.components.v1.components_pb2 import Component, GetLineageResponse

BYTES_PER_ID = 100


class _CachedPath(NamedTuple):
    ids: list[str]
    path_version: int


class LineageReader:
    def __init__(self, store: Store, cache: SharedCache) -> None:
        self._store = store
        self._path_cache: CacheNamespace[str, _CachedPath] = CacheNamespace(cache)

    async def read_ancestors(self, id: str, time: int) -> GetLineageResponse:
        """Return the ancestors at the event time `time`, root first."""
        if time != AS_OF_LATEST:
            return GetLineageResponse(ancestors=await retry_until_consistent(self._read_ancestors_at, id, time))
        response = GetLineageResponse()
        for ancestor in (await self.read_ancestor_path(id))[:-1]:
            fill_component(response.ancestors.add(), ancestor, ancestor.parent_id, ancestor.slot)
        return response

    async def read_component_at(self, id: str, time: int, *, with_path: bool) -> Component:
        """Return the component with its link, type and attributes at the event time `time`."""
        return await retry_until_consistent(self._read_component_at, id, time, with_path)

    async def read_ancestor_path(self, id: str) -> list[ComponentRecord]:
        """Return the current path from the root to the component `id`, inclusive."""
        if cached := self._path_cache.get(id):
            cached_components = await get_components(self._store, cached.ids)
            if path := _get_path_if_unchanged(cached_components, id, cached.path_version):
                return path
        component = await get_component(self._store, id)
        components_by_id: ComponentsById = {id: component}
        await load_ancestors(self._store, components_by_id, [component])
        if not (path := _get_path_if_unchanged(components_by_id, id, component.path_version)):
            INDEX_FALLBACKS.labels("lineage").inc()
            path = await retry_until_consistent(self._read_verified_path, id)
        cached = _CachedPath([record.id for record in path], _compute_path_version(path))
        self._path_cache.put(id, cached, BYTES_PER_ID * len(path))
        return path

    async def _read_verified_path(self, id: str) -> list[ComponentRecord]:
        component = await get_component(self._store, id)
        ancestry = await read_ancestry(self._store, [component], AS_OF_LATEST, AS_OF_LATEST)
        return get_ancestor_path(ancestry.components, component)

    async def _read_ancestors_at(self, id: str, time: int) -> list[Component]:
        path, links = await self._read_path_at(id, time)
        return await self._build_components_at(path[:-1], links[:-1], time)

    async def _read_component_at(self, id: str, time: int, with_path: bool) -> Component:
        path, links = await self._read_path_at(id, time)
        (message,) = await self._build_components_at(path[-1:], links[-1:], time)
        message.lots.extend(path[-1].lots)
        if with_path:
            message.path.extend(record.id for record in path)
        return message

    async def _read_path_at(self, id: str, time: int) -> tuple[list[ComponentRecord], list[Link | None]]:
        """Return the records from the root to the component `id`, and the link of each to its parent."""
        ancestry = await read_ancestry(self._store, [await get_component(self._store, id)], time, time)
        path = [ancestry.components[path_id] for path_id in ancestry.get_path(id, time)]
        return path, [None, *ancestry.get_ancestor_links(id, time)]

    async def _build_components_at(
        self, records: list[ComponentRecord], links: list[Link | None], time: int
    ) -> list[Component]:
        return [
            fill_component(Component(), record, link.parent_id if link else None, link.slot if link else "")
            for record, link in zip(await read_records_at(self._store, records, time), links, strict=True)
        ]


def _get_path_if_unchanged(
    components_by_id: ComponentsById, id: str, path_version: int
) -> list[ComponentRecord] | None:
    """Return the ancestor path of `id` if its version is `path_version`, and None otherwise.

    `path_version` must be that of a path that existed before `components_by_id` was read. Any later move gives a
    component on the path a higher `linked_at`.
    """
    with suppress(InconsistentReadError):
        if component := components_by_id[id]:
            path = get_ancestor_path(components_by_id, component)
            if _compute_path_version(path) == path_version:
                return path
    return None


def _compute_path_version(path: list[ComponentRecord]) -> int:
    return max([component.linked_at for component in path])
