"""Validates the staged links that have ended, together with the current links that follow them."""

from component_service.domain import limits
from component_service.domain.timestamps import MAX_TIME, MIN_TIME, format_time
from component_service.ingest.staging import StagingDatabase

# `history_links` has the ended links, and each current link whose component or slot has one. They are written in event
# time order, after every component exists. A link without a time starts when the previous link of either has ended.
_CREATE_HISTORY_LINKS = f"""
    CREATE INDEX ended_links_by_id ON ended_links (id, until);
    CREATE INDEX ended_links_by_slot ON ended_links (parent_id, slot, until);
    CREATE TABLE history_links AS
    WITH links AS (
        SELECT row_number, id, parent_id, slot, since, until FROM ended_links
        UNION ALL
        SELECT number, id, parent_id, slot, occurred_at, {MAX_TIME} FROM rows
        WHERE EXISTS (SELECT * FROM ended_links) AND parent_id != '' AND (
            id IN (SELECT id FROM ended_links)
            OR slot != '' AND (parent_id, slot) IN (SELECT parent_id, slot FROM ended_links)
        )
    )
    SELECT row_number, id, parent_id, slot, until, iif(since != {MIN_TIME}, since, max(
        coalesce((SELECT max(until) FROM ended_links WHERE id = links.id AND until < links.until), since),
        coalesce((
            SELECT max(until) FROM ended_links
            WHERE links.slot != '' AND parent_id = links.parent_id AND slot = links.slot AND until < links.until
        ), since)
    )) AS since FROM links;
    CREATE INDEX history_links_by_id ON history_links (id, since, until)
"""

_OVERLAPS = """
    SELECT * FROM (
        SELECT id, parent_id, slot, row_number, since, lag(until) OVER ordered AS previous_until,
            lag(id) OVER ordered, lag(parent_id) OVER ordered, lag(row_number) OVER ordered
        FROM history_links WHERE {condition} WINDOW ordered AS (PARTITION BY {key} ORDER BY since, until)
    ) WHERE since < previous_until
"""

# A link is open when it is written, so it must not close a cycle with any link that ends after it starts.
_CYCLES = f"""
    WITH RECURSIVE ancestors (row_number, start_id, id, since, distance) AS (
        SELECT row_number, id, parent_id, since, 1 FROM ended_links
        UNION
        SELECT ancestors.row_number, start_id, rows.parent_id, since, distance + 1
        FROM ancestors JOIN rows USING (id) WHERE distance < {limits.MAX_TREE_LEVELS} AND id != start_id
        UNION
        SELECT ancestors.row_number, start_id, link.parent_id, ancestors.since, distance + 1
        FROM ancestors JOIN ended_links link USING (id)
        WHERE distance < {limits.MAX_TREE_LEVELS} AND id != start_id AND link.until > ancestors.since
            AND link.since < (SELECT max(until) FROM ended_links WHERE ended_links.id = start_id)
    )
    SELECT DISTINCT start_id, row_number FROM ancestors WHERE id = start_id
"""


async def validate_link_histories(staging: StagingDatabase) -> None:
    """Create the table `history_links`, and report overlaps and cycles in it."""
    await staging.execute_script(_CREATE_HISTORY_LINKS)
    async for page in staging.iter_pages(_OVERLAPS.format(key="id", condition="true")):
        for id, parent_id, _, row_number, since, _, _, other_parent_id, other_row_number in page:
            message = f"is in both {other_parent_id!r} and {parent_id!r} at {format_time(since)}"
            staging.add_problem(id, message, [other_row_number, row_number])
    async for page in staging.iter_pages(_OVERLAPS.format(key="parent_id, slot", condition="slot != ''")):
        for id, parent_id, slot, row_number, since, _, other_id, _, other_row_number in page:
            message = f"has more than one child in slot {slot!r} at {format_time(since)}: {other_id!r}, {id!r}"
            staging.add_problem(parent_id, message, [other_row_number, row_number])
    async for page in staging.iter_pages(_CYCLES):
        for id, row_number in page:
            staging.add_problem(id, "has an ended link to one of its own descendants", [row_number])
