"""Validates `link_steps` against the stored links, so that a dry run reports what the writes would be rejected for.

The steps are already consistent with each other. The store validates each write again, which covers concurrent writes.
"""

from collections.abc import Sequence

from common.store import Store
from component_service.commands.link_validation import describe_interval
from component_service.domain import limits
from component_service.domain.links import Link
from component_service.domain.timestamps import MAX_TIME, MIN_TIME
from component_service.ingest.row_validation import RowLink
from component_service.ingest.staging import StagingDatabase
from component_service.storage.components import ComponentsById, get_components, load_ancestors, require_components
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.ledger import ChildLinkCache

_STEPS_INTO_STORED_SLOTS = """
    SELECT row_number, id, parent_id, slot, since, until FROM link_steps
    WHERE NOT is_end AND slot != '' AND parent_id IN stored_ids ORDER BY parent_id
"""

# A path that starts at a step can reach the store only through one of these.
_STORED_ENDPOINTS = """
    SELECT id FROM (
        SELECT id FROM link_steps UNION SELECT parent_id FROM link_steps UNION SELECT parent_id FROM existing_parents
    ) WHERE id IN stored_ids
"""

# `height` counts the levels of stored descendants.
_CREATE_STORED_LINKS = "CREATE TABLE stored_links (id TEXT PRIMARY KEY, parent_id TEXT, height INTEGER) WITHOUT ROWID"

_PARENT_AFTER_IMPORT = f"""coalesce(
    (SELECT parent_id FROM link_steps WHERE id = ancestor_id AND NOT is_end AND until = {MAX_TIME}),
    (
        SELECT iif(EXISTS (
            SELECT * FROM link_steps WHERE id = stored.id AND parent_id = stored.parent_id AND is_end
        ), '', parent_id) FROM stored_links stored WHERE id = ancestor_id
    ),
    (SELECT parent_id FROM rows WHERE id = ancestor_id)
)"""

# `level` is that of the step's deepest descendant, if `ancestor_id` is a root.
_INVALID_PATHS = f"""
    WITH RECURSIVE paths (row_number, start_id, start_parent_id, ancestor_id, level) AS (
        SELECT row_number, id, step.parent_id, step.parent_id, 2 + coalesce(height, 0)
        FROM link_steps step LEFT JOIN stored_links USING (id) WHERE NOT is_end
        UNION ALL
        SELECT row_number, start_id, start_parent_id, {_PARENT_AFTER_IMPORT}, level + 1
        FROM paths WHERE ancestor_id NOT IN ('', start_id) AND level <= {limits.MAX_TREE_LEVELS}
    )
    SELECT row_number, start_id, start_parent_id, ancestor_id = start_id FROM paths
    WHERE ancestor_id = start_id OR (ancestor_id != '' AND level > {limits.MAX_TREE_LEVELS})
"""


class LinkStepValidator:
    def __init__(self, staging: StagingDatabase, store: Store, link_cache: ChildLinkCache) -> None:
        self._staging, self._store, self._link_cache = staging, store, link_cache

    async def validate_steps(self) -> None:
        """Report each step into an occupied slot, and each that would close a cycle or make a tree too deep."""
        if not self._staging.select_rows("SELECT * FROM link_steps LIMIT 1"):
            return
        async for page in self._staging.iter_pages(_STEPS_INTO_STORED_SLOTS):
            parents = require_components(await get_components(self._store, {step[2] for step in page}))
            histories = await retry_until_consistent(self._link_cache.get_histories, parents)
            histories_by_parent = {history.parent_id: history for history in histories}
            for row_number, id, parent_id, slot, since, until in page:
                occupants = histories_by_parent[parent_id].get_slot_links(slot)
                self._validate_slot(row_number, id, RowLink(parent_id, slot, since, until), occupants)
        await self._validate_paths()

    def _validate_slot(self, row_number: str, id: str, link: RowLink, occupants: Sequence[Link]) -> None:
        """A link without a time starts when the slot was last vacated, so it must end after every occupant."""
        if any(occupant.id == id and occupant.until == link.until for occupant in occupants):
            return  # another import of the same file has written the link
        for occupant in occupants:
            if occupant.id == id:
                continue
            vacated_at = self._get_end_after_import(occupant)
            if link.since == MIN_TIME:
                is_occupied = vacated_at == MAX_TIME or vacated_at > link.until
            else:
                is_occupied = occupant.since < link.until and link.since < vacated_at
            if is_occupied:
                message = (
                    f"cannot be attached to slot {link.slot!r} of {link.parent_id!r}: "
                    f"it is occupied by {occupant.id!r} {describe_interval(occupant)}"
                )
                self._staging.add_problem(id, message, [row_number])
                return

    def _get_end_after_import(self, link: Link) -> int:
        query = """
            SELECT coalesce(min(until), ?5) FROM link_steps
            WHERE id = ?1 AND parent_id = ?2 AND slot = ?3 AND is_end AND until BETWEEN ?4 AND ?5
        """
        ((until,),) = self._staging.select_rows(query, link.id, link.parent_id, link.slot, link.since, link.until)
        return int(until)

    async def _validate_paths(self) -> None:
        staging = self._staging
        await staging.execute_script(_CREATE_STORED_LINKS)
        async for page in staging.iter_pages(_STORED_ENDPOINTS):
            components = await retry_until_consistent(self._read_with_ancestors, [id for (id,) in page])
            records = filter(None, components.values())
            staging.insert_rows(
                "stored_links",
                [(record.id, record.parent_id or "", len(record.descendant_counts)) for record in records],
            )
        async for page in staging.iter_pages(_INVALID_PATHS):
            for row_number, id, parent_id, is_cycle in page:
                outcome = "create a cycle" if is_cycle else f"make a tree of more than {limits.MAX_TREE_LEVELS} levels"
                message = f"cannot be attached to {parent_id!r}: the link would {outcome}"
                staging.add_problem(id, message, [row_number])

    async def _read_with_ancestors(self, ids: Sequence[str]) -> ComponentsById:
        components = await get_components(self._store, ids)
        await load_ancestors(self._store, components, require_components(components))
        return components
