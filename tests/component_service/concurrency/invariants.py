"""Invariants of a store with no write in progress. Expected values are computed from the parent links alone."""

from component_service.domain.records import BY_PARENT, BY_PATH, COMPONENTS
from tests.component_service.concurrency.cluster import SHARD_COUNT


def compute_path(components, id):
    parent_id = components[id].parent_id
    return [*compute_path(components, parent_id), id] if parent_id else [id]


def get_stored_components(store):
    return {component.id: component for component in store.inner.tables[COMPONENTS.name].values()}


async def assert_store_consistent(store, server):
    """Assert that indexes, paths, counts, checksums and query results all match the parent links."""
    store.sync_indexes()
    components = get_stored_components(store)
    paths = {id: compute_path(components, id) for id in components}
    for id, component in components.items():
        descendant_paths = sorted(path for path in paths.values() if id in path[:-1])
        descendant_ids = [path[-1] for path in descendant_paths]
        child_ids = [path[-1] for path in descendant_paths if path[-2] == id]

        assert component.path == "|".join(paths[id])
        assert component.path_version == max(components[path_id].linked_at for path_id in paths[id])
        assert sum(component.descendant_counts[:1]) == len(child_ids)
        assert sum(component.descendant_counts) == len(descendant_ids)
        assert component.subtree_hold_count == sum(
            len(components[subtree_id].holds) for subtree_id in (id, *descendant_ids)
        )

        assert [row.id for row in await store.query(COMPONENTS.query_index(BY_PARENT, id))] == child_ids
        shards = [
            await store.query(COMPONENTS.query_index(BY_PATH, f"{id}#{shard + 1}")) for shard in range(SHARD_COUNT)
        ]
        assert {row.id for rows in shards for row in rows} == {path[-1] for path in paths.values() if path[0] == id}

        assert await server.get_subtree_ids(id) == descendant_ids
        assert await server.get_child_ids(id) == child_ids
        assert await server.get_ancestor_ids(id) == paths[id][:-1]
    problems = list((await server.check_components()).problems)
    assert not problems, problems
