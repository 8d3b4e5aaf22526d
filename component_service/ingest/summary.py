"""Summarizes the structure of the staged rows, so that a misread file is visible before it is written."""

from component_service.ingest.staging import StagingDatabase
from tracegrid.components.v1.components_pb2 import ImportSummary

MAX_ROOT_IDS = 5

# The traversal visits only the rows that have children, which are few. The rows contain no cycle.
_COUNTS = """
    WITH RECURSIVE
        assemblies AS MATERIALIZED (SELECT id, parent_id FROM rows WHERE id IN (SELECT parent_id FROM rows)),
        levels (id, level) AS (
            SELECT id, 2 FROM assemblies WHERE parent_id NOT IN (SELECT id FROM assemblies)
            UNION ALL
            SELECT assemblies.id, level + 1 FROM levels JOIN assemblies ON assemblies.parent_id = levels.id
        )
    SELECT
        (SELECT count(*) FROM rows WHERE parent_id = ''),
        coalesce((SELECT max(level) FROM levels), EXISTS (SELECT * FROM rows)),
        (SELECT count(*) FROM ended_links),
        (SELECT count(*) FROM lots),
        (SELECT count(DISTINCT id) FROM holds WHERE NOT is_released)
"""


async def summarize_rows(staging: StagingDatabase) -> ImportSummary:
    ((root_count, depth, ended_link_count, lot_count, held_count),) = await staging.select_in_thread(_COUNTS)
    root_rows = staging.select_rows("SELECT id FROM rows WHERE parent_id = '' AND slot = '' LIMIT ?", MAX_ROOT_IDS)
    return ImportSummary(
        root_count=root_count,
        root_ids=[id for (id,) in root_rows],
        depth=depth,
        link_count=staging.component_count - root_count,
        ended_link_count=ended_link_count,
        lot_count=lot_count,
        held_count=held_count,
        duplicate_row_count=staging.duplicate_row_count,
    )
