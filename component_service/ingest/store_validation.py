"""Validates the staged rows against the store, and computes the order in which the new rows are written."""

import shlex
from collections.abc import Collection

from common.concurrency import yield_to_other_calls
from common.store import Scan, Store
from component_service.commands.components import CreateComponent
from component_service.domain import limits
from component_service.domain.links import ChildLinkHistory
from component_service.domain.records import COMPONENTS, ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, MAX_TIME, MIN_TIME, format_time
from component_service.ingest.comparison import StoreComparer
from component_service.ingest.row_validation import ParsedRow, format_id_list, is_null_literal
from component_service.ingest.staging import MAX_ROWS_PER_PROBLEM, ROWS_PER_PAGE, ProblemKind, StagingDatabase
from component_service.ingest.step_validation import LinkStepValidator
from component_service.storage.components import ComponentsById, get_ancestor_path, get_components, load_ancestors
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.ledger import ChildLinkCache

GENERATED_ROW_NUMBER = 0  # for a row that `create_missing_parents` adds
MAX_ROWS_PER_CHILD_LIMIT_PROBLEM = 5
MIN_ROWS_FOR_EMPTY_CHECK = 5000  # the check reads one page of a scan, which must cost little beside a get for each row

_IS_NEW = "id NOT IN stored_ids"

# The order is depth first, so that each transaction updates few parents. `depth` counts from the first new ancestor,
# and `level` from the root. `existing_parents` contains the stored parents of new rows.
_CREATE_WRITE_ORDER = f"""
    CREATE TABLE write_order AS
    WITH RECURSIVE traversal (depth, root_id, parent_id, position, id, level) AS (
        SELECT 0, id, parent_id, position, id, 1 FROM rows WHERE parent_id = '' AND {_IS_NEW}
        UNION ALL
        SELECT 0, root_id, parent_id, position, id, level + 1
        FROM existing_parents JOIN rows USING (parent_id) WHERE {_IS_NEW}
        UNION ALL
        SELECT depth + 1, root_id, rows.parent_id, rows.position, rows.id, level + 1
        FROM traversal JOIN rows ON rows.parent_id = traversal.id
        WHERE level <= {limits.MAX_TREE_LEVELS} AND rows.{_IS_NEW}
        ORDER BY 1 DESC, 2, 3, 4
    )
    SELECT position, root_id, level FROM traversal
"""


class StoreValidator:
    def __init__(self, staging: StagingDatabase, store: Store, link_cache: ChildLinkCache) -> None:
        self._staging, self._store, self._link_cache = staging, store, link_cache

    async def validate_rows(self, comparer: StoreComparer, *, create_missing_parents: bool) -> None:
        """Report problems, and create the table `write_order`: the new rows, grouped by tree, with parents first."""
        await self._compare_stored_rows(comparer)
        await self._resolve_missing_parents(create_missing_parents)
        await self._validate_parents()
        await self._staging.execute_script(_CREATE_WRITE_ORDER)
        await self._report_excess_depth()
        await comparer.stage_steps_of_new_components()
        if not self._staging.problem_counts[ProblemKind.VALIDATION_ERROR]:  # a cycle among the rows is reported once
            await LinkStepValidator(self._staging, self._store, self._link_cache).validate_steps()

    async def _compare_stored_rows(self, comparer: StoreComparer) -> None:
        staging = self._staging
        if staging.row_count >= MIN_ROWS_FOR_EMPTY_CHECK and await self._is_store_empty():
            return
        for offset in range(0, staging.row_count, ROWS_PER_PAGE):
            bounds = offset + 1, offset + ROWS_PER_PAGE
            id_rows = staging.select_rows("SELECT id FROM rows WHERE position BETWEEN ? AND ?", *bounds)
            components = await self._load_stored_components([id for (id,) in id_rows])
            if any(components.values()):
                rows = staging.select_changes("rows WHERE position BETWEEN ? AND ?", *bounds)
                await comparer.compare_rows([(row, stored) for row in rows if (stored := components[row[1].id])])
            await yield_to_other_calls()

    async def _is_store_empty(self) -> bool:
        components, cursor = await self._store.scan_page(Scan(COMPONENTS))
        return not components and cursor is None

    async def _load_stored_components(self, ids: Collection[str]) -> ComponentsById:
        """Read `ids` from the store, and add those that exist to the table `stored_ids`."""
        components = await get_components(self._store, ids)
        self._staging.insert_rows("stored_ids", [(id,) for id, component in components.items() if component])
        return components

    async def _resolve_missing_parents(self, create_missing_parents: bool) -> None:
        """Stage a row, or report a problem, for each parent_id that is neither staged nor stored."""
        query = """
            SELECT parent_id FROM (SELECT parent_id FROM rows UNION SELECT parent_id FROM ended_links)
            WHERE parent_id != '' AND parent_id NOT IN (SELECT id FROM rows)
        """
        async for page in self._staging.iter_pages(query):
            components = await self._load_stored_components([id for (id,) in page])
            missing_ids = [id for id, component in components.items() if component is None]
            if create_missing_parents:
                changes = [CreateComponent(id, occurred_at=MIN_TIME) for id in missing_ids if not is_null_literal(id)]
                self._staging.add_rows([ParsedRow(GENERATED_ROW_NUMBER, change) for change in changes])
                missing_ids = list(filter(is_null_literal, missing_ids))
            for id in missing_ids:
                self._report_missing_parent(id)

    def _report_missing_parent(self, id: str) -> None:
        query = """
            SELECT number, id FROM rows WHERE parent_id = ?1
            UNION ALL SELECT row_number, id FROM ended_links WHERE parent_id = ?1 LIMIT ?2
        """
        rows = self._staging.select_rows(query, id, MAX_ROWS_PER_PROBLEM)
        child_list = format_id_list([repr(child_id) for _, child_id in rows])
        message = f"is neither a row nor a stored component, but is the parent_id of {child_list}"
        if is_null_literal(id):
            message += f". If it means no parent, pass --null {shlex.quote(id.strip())}"
        self._staging.add_problem(id, message, [row_number for row_number, _ in rows])

    async def _validate_parents(self) -> None:
        """Create the table `existing_parents`, and validate the child counts and slots of the new rows' parents."""
        staging = self._staging
        await staging.execute_script("CREATE TABLE existing_parents (parent_id TEXT, root_id TEXT, level INTEGER)")
        query = f"""
            SELECT parent_id, count(*), max(slot != ''), parent_id IN stored_ids
            FROM rows WHERE parent_id != '' AND {_IS_NEW}
            GROUP BY parent_id HAVING parent_id IN stored_ids OR count(*) > {limits.MAX_CHILDREN}
        """
        async for page in staging.iter_pages(query):
            stored_ids = [id for id, _, _, is_stored in page if is_stored]
            paths = await retry_until_consistent(self._read_ancestor_paths, stored_ids)
            staging.insert_rows("existing_parents", [(id, path[0].id, len(path)) for id, path in paths.items()])
            parents_to_validate = []
            for id, new_child_count, has_slots, is_stored in page:
                if not is_stored:
                    self._report_child_limit(id)
                    continue
                parent = paths[id][-1]
                if has_slots or new_child_count + parent.child_count > limits.MAX_CHILDREN:
                    parents_to_validate.append(parent)
            for history in await retry_until_consistent(self._link_cache.get_histories, parents_to_validate):
                self._validate_new_children(history)

    async def _read_ancestor_paths(self, ids: Collection[str]) -> dict[str, list[ComponentRecord]]:
        components_by_id = await get_components(self._store, ids)
        parents = [component for component in components_by_id.values() if component]
        await load_ancestors(self._store, components_by_id, parents)
        return {parent.id: get_ancestor_path(components_by_id, parent) for parent in parents}

    def _validate_new_children(self, history: ChildLinkHistory) -> None:
        """`history` can already contain a new row's link, if another import of the same file is running."""
        staging, parent_id = self._staging, history.parent_id
        query = f"SELECT number, id, slot, occurred_at FROM rows WHERE parent_id = ? AND {_IS_NEW}"
        rows = staging.select_rows(query, parent_id)
        child_ids = {link.id for link in history.get_links_at(AS_OF_LATEST)} | {id for _, id, _, _ in rows}
        if len(child_ids) > limits.MAX_CHILDREN:
            self._report_child_limit(parent_id)
        for row_number, id, slot, occurred_at in rows:
            last_link = history.get_last_link_in_slot(slot)
            if last_link is None or last_link.id == id or self._is_ended_by_import(last_link.id, parent_id):
                continue
            prefix = f"cannot be attached to slot {slot!r} of {parent_id!r}"
            if last_link.until == MAX_TIME:
                staging.add_problem(id, f"{prefix}: it is occupied by {last_link.id!r}", [row_number])
            elif MIN_TIME < occurred_at < last_link.until:
                cause = f"it was occupied by {last_link.id!r} until {format_time(last_link.until)}"
                staging.add_problem(id, f"{prefix} at {format_time(occurred_at)}: {cause}", [row_number])

    def _is_ended_by_import(self, id: str, parent_id: str) -> bool:
        query = "SELECT * FROM link_steps WHERE id = ? AND parent_id = ? AND is_end"
        return bool(self._staging.select_rows(query, id, parent_id))

    def _report_child_limit(self, parent_id: str) -> None:
        query = f"SELECT number FROM rows WHERE parent_id = ? AND {_IS_NEW} LIMIT ?"
        rows = self._staging.select_rows(query, parent_id, MAX_ROWS_PER_CHILD_LIMIT_PROBLEM)
        message = f"would have more than {limits.MAX_CHILDREN:,} children"
        self._staging.add_problem(parent_id, message, [row_number for (row_number,) in rows])

    async def _report_excess_depth(self) -> None:
        query = f"SELECT id, number FROM write_order JOIN rows USING (position) WHERE level > {limits.MAX_TREE_LEVELS}"
        async for page in self._staging.iter_pages(query):
            for id, row_number in page:
                self._staging.add_problem(id, f"would be more than {limits.MAX_TREE_LEVELS} levels deep", [row_number])
