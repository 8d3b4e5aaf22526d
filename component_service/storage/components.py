"""Reads components and their ancestors."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from common.errors import NotFound
from common.store import Store
from component_service.domain.paths import parse_ancestor_ids
from component_service.domain.records import COMPONENTS, ComponentRecord
from component_service.storage.consistency import InconsistentReadError, transact_get_many

MAX_IDS_PER_ERROR = 5

type ComponentsById = dict[str, ComponentRecord | None]
"""The result of a read. The value is None for an id that does not exist."""


def make_not_found_error(id: str) -> NotFound:
    return NotFound(f"no component has the id {id!r}", reason="COMPONENT_NOT_FOUND", ids=[id])


def make_missing_ids_error(ids: Sequence[str]) -> NotFound:
    """Return the error for a request whose `ids` field has unknown ids, and which did not set `ignore_missing`."""
    examples = ", ".join(map(repr, ids[:MAX_IDS_PER_ERROR])) + (", ..." if len(ids) > MAX_IDS_PER_ERROR else "")
    message = f"no component exists for {len(ids):,} of the ids: {examples}. Set ignore_missing to skip unknown ids"
    return NotFound(message, reason="COMPONENT_NOT_FOUND", ids=ids)


async def get_component(store: Store, id: str) -> ComponentRecord:
    component = await store.get(COMPONENTS, (id,))
    if component is None:
        raise make_not_found_error(id)
    return component


async def get_components(store: Store, ids: Collection[str]) -> ComponentsById:
    return dict(zip(ids, await store.get_many(COMPONENTS, [(id,) for id in ids]), strict=True))


async def transact_get_components(store: Store, ids: Collection[str]) -> ComponentsById:
    return dict(zip(ids, await transact_get_many(store, [(COMPONENTS, (id,)) for id in ids]), strict=True))


async def get_linked_components(store: Store, ids: Collection[str]) -> list[ComponentRecord]:
    """Read components that links refer to, and that therefore must exist."""
    return require_components(await get_components(store, ids))


def require_components(components_by_id: ComponentsById) -> list[ComponentRecord]:
    """Return the values of `components_by_id`, or raise InconsistentReadError if any is None."""
    components = [component for component in components_by_id.values() if component is not None]
    if len(components) < len(components_by_id):
        missing_id = next(id for id, component in components_by_id.items() if component is None)
        raise InconsistentReadError(f"component {missing_id!r}")
    return components


async def load_ancestors(
    store: Store, components_by_id: ComponentsById, components: Iterable[ComponentRecord | None]
) -> None:
    """Add every ancestor of `components` to `components_by_id`. This takes one batch get, unless a path is stale."""
    while child_by_parent_id := {child.parent_id: child for child in components if child and child.parent_id}:
        candidate_ids = {
            id for parent_id, child in child_by_parent_id.items() for id in (parent_id, *parse_ancestor_ids(child.path))
        }
        loaded = await get_components(store, candidate_ids - components_by_id.keys())
        components_by_id |= loaded
        components = [record for record in loaded.values() if record and record.parent_id not in components_by_id]


def get_ancestor_path(
    components_by_id: Mapping[str, ComponentRecord | None], component: ComponentRecord
) -> list[ComponentRecord]:
    """Return the path from the root to `component`, inclusive.

    Raise InconsistentReadError if an ancestor is missing from `components_by_id`, or if the links form a cycle.
    """
    path = [component]
    while component.parent_id is not None:
        parent = components_by_id.get(component.parent_id)
        if parent is None or len(path) > len(components_by_id):
            raise InconsistentReadError(f"the ancestor path of {path[0].id!r}")
        path.append(component := parent)
    return path[::-1]
