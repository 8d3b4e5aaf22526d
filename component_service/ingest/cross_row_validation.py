"""Validates the staged rows against each other, without reading the store."""

import asyncio
from array import array
from collections.abc import Sequence
from itertools import compress, count

from common.concurrency import yield_to_event_loop
from component_service.ingest.link_histories import validate_link_histories
from component_service.ingest.merging import merge_repeated_rows
from component_service.ingest.row_validation import format_id_list
from component_service.ingest.staging import MAX_ROWS_PER_PROBLEM, StagingDatabase

# Every row in a cycle has a child, and most rows have none.
_LINKS_OF_ASSEMBLIES = """
    SELECT child.position, parent.position FROM rows child JOIN rows parent ON parent.id = child.parent_id
    WHERE child.id IN (SELECT parent_id FROM rows)
"""


async def validate_staged_rows(staging: StagingDatabase) -> None:
    """Report conflicting rows, slot conflicts and cycles. Afterwards, `staging` has one row per id."""
    await staging.execute_script(
        "CREATE INDEX rows_by_id ON rows (id); CREATE INDEX rows_by_parent ON rows (parent_id, slot)"
    )
    await merge_repeated_rows(staging)
    await _report_slot_conflicts(staging)
    await _report_cycles(staging)
    await validate_link_histories(staging)


async def _report_slot_conflicts(staging: StagingDatabase) -> None:
    conflicts_query = "SELECT parent_id, slot FROM rows WHERE slot != '' GROUP BY parent_id, slot HAVING count(*) > 1"
    occupants_query = "SELECT number, id FROM rows WHERE parent_id = ? AND slot = ? LIMIT ?"
    async for page in staging.iter_pages(conflicts_query):
        for parent_id, slot in page:
            rows = staging.select_rows(occupants_query, parent_id, slot, MAX_ROWS_PER_PROBLEM)
            message = f"has more than one child in slot {slot!r}: {format_id_list([repr(id) for _, id in rows])}"
            staging.add_problem(parent_id, message, [row_number for row_number, _ in rows])


async def _report_cycles(staging: StagingDatabase) -> None:
    parent_positions = array("q", [0]) * (staging.row_count + 1)
    async for page in staging.iter_pages(_LINKS_OF_ASSEMBLIES):
        for child_position, parent_position in page:
            parent_positions[child_position] = parent_position
    for cycle in await asyncio.to_thread(_find_cycles, parent_positions):
        rows = [
            staging.select_rows("SELECT number, id FROM rows WHERE position = ?", position)[0] for position in cycle
        ]
        ids = [id for _, id in rows]
        message = f"is in a cycle of parent_id links: {format_id_list([repr(id) for id in [*ids, ids[0]]], ' -> ')}"
        staging.add_problem(ids[0], message, [row_number for row_number, _ in rows])
        await yield_to_event_loop()


def _find_cycles(parent_positions: Sequence[int]) -> list[list[int]]:
    """Return up to MAX_ROWS_PER_PROBLEM positions of each cycle. A parent position of 0 means no parent."""
    first_visited_from = array("q", [0]) * len(parent_positions)
    cycles = []
    for start in compress(count(), parent_positions):
        position = start
        while position and not first_visited_from[position]:
            first_visited_from[position] = start
            position = parent_positions[position]
        if position and first_visited_from[position] == start:
            cycle = [position]
            while parent_positions[cycle[-1]] != position and len(cycle) < MAX_ROWS_PER_PROBLEM:
                cycle.append(parent_positions[cycle[-1]])
            cycles.append(cycle)
    return cycles
