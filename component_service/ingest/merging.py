"""Merges the staged rows that have the same id, or reports why they conflict."""

from msgspec.structs import replace

from component_service.commands.components import CreateComponent
from component_service.domain import limits
from component_service.domain.timestamps import MIN_TIME, format_time
from component_service.ingest.row_validation import format_id_list, format_value
from component_service.ingest.staging import MAX_ROWS_PER_PROBLEM, StagingDatabase, decode_change

_REPEATED_ROWS = """
    SELECT position, number, change, ended_links.parent_id, ended_links.slot, since, until
    FROM rows LEFT JOIN ended_links USING (position)
    WHERE rows.id IN (SELECT id FROM rows GROUP BY id HAVING count(*) > 1) ORDER BY rows.id, position
"""
_DELETE_REPEATED_ROWS = """
    DELETE FROM rows WHERE position NOT IN (SELECT min(position) FROM rows GROUP BY id);
    DELETE FROM ended_links
    WHERE position NOT IN (SELECT min(position) FROM ended_links GROUP BY id, parent_id, slot, since, until)
"""


class _MergedRows:
    """The rows of one component. They must agree on everything but their lots and their ended links."""

    def __init__(self, position: int, change: CreateComponent) -> None:
        self.position, self.change = position, change
        self.row_numbers: list[str] = []
        self.duplicate_count = 0
        self._lot_ids: dict[str, None] = {}
        self._links: set[tuple[object, ...]] = set()
        self._parent_ids: dict[str, None] = {}
        self._conflict = ""

    def add_row(self, row_number: str, change: CreateComponent, ended_link: tuple[object, ...] | None) -> None:
        link = ended_link or (change.parent_id, change.slot, change.occurred_at)
        self.duplicate_count += link in self._links and all(lot_id in self._lot_ids for lot_id in change.lots)
        self._links.add(link)
        self._lot_ids |= dict.fromkeys(change.lots)
        conflict = _describe_value_conflict(self.change, change)
        if not ended_link:
            if not self._parent_ids:
                self.change = change
            self._parent_ids[change.parent_id] = None
            conflict = conflict or _describe_link_conflict(self.change, change)
        if len(self.row_numbers) < MAX_ROWS_PER_PROBLEM - 1 or (conflict and not self._conflict):
            self.row_numbers.append(row_number)
        self._conflict = self._conflict or conflict

    def build_change(self) -> CreateComponent:
        return replace(self.change, lots=tuple(self._lot_ids))

    def describe_conflict(self) -> str:
        if len(self._parent_ids) > 1:
            parents = [repr(parent_id) if parent_id else "none" for parent_id in self._parent_ids]
            return f"has more than one parent_id: {format_id_list(parents)}"
        if len(self._lot_ids) > limits.MAX_LOTS_PER_COMPONENT:
            return f"has {len(self._lot_ids):,} lots, over the limit of {limits.MAX_LOTS_PER_COMPONENT}"
        return self._conflict and f"appears in rows that differ: {self._conflict}"


async def merge_repeated_rows(staging: StagingDatabase) -> None:
    """Afterwards, the table `rows` has one row per id, with its current link."""
    merged = None
    async for page in staging.iter_pages(_REPEATED_ROWS):
        for position, row_number, encoded_change, *ended_link in page:
            change = decode_change(encoded_change)
            if merged is None or merged.change.id != change.id:
                _store_merged_rows(staging, merged)
                merged = _MergedRows(position, change)
            merged.add_row(row_number, change, tuple(ended_link) if ended_link[0] else None)
    if merged:
        _store_merged_rows(staging, merged)
        await staging.execute_script(_DELETE_REPEATED_ROWS)
        ((staging.component_count,),) = await staging.select_in_thread("SELECT count(*) FROM rows")


def _store_merged_rows(staging: StagingDatabase, merged: _MergedRows | None) -> None:
    if merged is None:
        return
    if message := merged.describe_conflict():
        staging.add_problem(merged.change.id, message, merged.row_numbers)
    staging.replace_change(merged.position, merged.build_change())
    staging.duplicate_row_count += merged.duplicate_count


def _describe_value_conflict(first: CreateComponent, second: CreateComponent) -> str:
    if first.type != second.type:
        return f"type is {first.type!r} and {second.type!r}"
    if first.attributes == second.attributes:
        return ""
    name, _ = min(first.attributes.items() ^ second.attributes.items())
    values = " and ".join(format_value(change.attributes.get(name)) for change in (first, second))
    return f"attribute {format_value(name)} is {values}"


def _describe_link_conflict(first: CreateComponent, second: CreateComponent) -> str:
    if first.parent_id != second.parent_id:
        return f"parent_id is {first.parent_id!r} and {second.parent_id!r}"
    if first.slot != second.slot:
        return f"slot is {first.slot!r} and {second.slot!r}"
    if first.occurred_at != second.occurred_at:
        times = [MIN_TIME if change.occurred_at is None else change.occurred_at for change in (first, second)]
        return f"occurred_at is {' and '.join(map(format_time, times))}"
    return ""
