"""Compares staged rows with the stored components, and stages the writes that follow the creation of components.

Those writes are in the tables `value_steps`, `link_steps` and `hold_steps`, which `follow_up_writer` executes.
"""

from collections.abc import Sequence

import msgspec

from common.store import Store
from component_service.commands.components import CreateComponent, UpdateComponent
from component_service.commands.lots import AddComponentToLot
from component_service.domain.ledger_entries import AuditEntry, decode_entry
from component_service.domain.links import Link, build_link_history
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import MAX_TIME, MIN_TIME
from component_service.ingest.differences import (
    Comparison,
    Rework,
    compare_holds,
    compare_links,
    compare_values,
    find_rework,
    format_differences,
)
from component_service.ingest.row_validation import RowHold, RowLink
from component_service.ingest.staging import NumberedRow, StagingDatabase
from component_service.storage.consistency import retry_until_consistent
from component_service.storage.ledger import read_ended_links, read_sequenced_entries

type StoredRow = tuple[NumberedRow, ComponentRecord]

_STAGE_STEPS_OF_NEW_COMPONENTS = f"""
    INSERT INTO link_steps
    SELECT row_number, id, parent_id, slot, since, until, false FROM history_links WHERE id NOT IN stored_ids
    UNION ALL
    SELECT row_number, id, parent_id, slot, since, until, true FROM history_links
    WHERE id NOT IN stored_ids AND until != {MAX_TIME};
    INSERT INTO hold_steps SELECT * FROM holds WHERE id NOT IN stored_ids
"""


class StoreComparer:
    def __init__(self, staging: StagingDatabase, store: Store, update: bool, resume_clock: int) -> None:
        """A component that was created after `resume_clock` is from an interrupted run, and is completed."""
        self._staging, self._store, self._update = staging, store, update
        self.resume_clock = resume_clock

    async def compare_rows(self, rows: Sequence[StoredRow]) -> None:
        """Stage the corrections that are permitted, and report the other differences."""
        ended_links = await retry_until_consistent(read_ended_links, self._store, [stored for _, stored in rows])
        links_by_id = {stored.id: build_link_history(stored, ended_links.get(stored.id, ())) for _, stored in rows}
        # The audit entries are read only for the few components that differ.
        differing_rows = [
            (row, stored)
            for row, stored in rows
            if self._compare_row(row[1], stored, links_by_id[stored.id], Rework()) != Comparison()
        ]
        records = [stored for _, stored in differing_rows]
        entry_lists = await retry_until_consistent(read_sequenced_entries, self._store, AuditEntry, records)
        for ((row_number, row), stored), entries in zip(differing_rows, entry_lists, strict=True):
            audit_entries = [decode_entry(entry, AuditEntry) for entry in entries]
            rework = find_rework(audit_entries, ended_links.get(row.id, ()))
            comparison = self._compare_row(row, stored, links_by_id[row.id], rework)
            is_resumed = stored.created_at >= self.resume_clock
            if comparison.correctable and (self._update or is_resumed):
                self._stage_corrections(row_number, stored, comparison)
                comparison.correctable.clear()
            if descriptions := comparison.conflicts + comparison.correctable:
                self._staging.add_difference(row.id, format_differences(descriptions), row_number)

    async def stage_steps_of_new_components(self) -> None:
        await self._staging.execute_script(_STAGE_STEPS_OF_NEW_COMPONENTS)

    def _compare_row(
        self, row: CreateComponent, stored: ComponentRecord, stored_links: Sequence[Link], rework: Rework
    ) -> Comparison:
        staging, comparison = self._staging, Comparison()
        if staging.has_links or not self._update:  # a file of corrections need not have a parent column
            compare_links(comparison, self._get_links(row), stored_links, rework)
        compare_values(comparison, row, stored, rework, staging.attribute_names)
        if staging.has_holds:
            query = "SELECT hold_id, reason, lot_id, placed_at, is_released FROM holds WHERE id = ?"
            holds = staging.select_rows(query, row.id)
            compare_holds(comparison, map(RowHold._make, holds), stored, rework)
        return comparison

    def _get_links(self, row: CreateComponent) -> list[RowLink]:
        query = "SELECT parent_id, slot, since, until FROM history_links WHERE id = ? ORDER BY since, until"
        if self._staging.has_ended_links and (links := self._staging.select_rows(query, row.id)):
            return list(map(RowLink._make, links))
        since = MIN_TIME if row.occurred_at is None else row.occurred_at
        return [RowLink(row.parent_id, row.slot, since, MAX_TIME)] if row.parent_id else []

    def _stage_corrections(self, row_number: int, stored: ComponentRecord, comparison: Comparison) -> None:
        staging, id, number = self._staging, stored.id, str(row_number)
        changes: list[UpdateComponent | AddComponentToLot] = [
            AddComponentToLot(id, lot_id) for lot_id in comparison.lot_ids
        ]
        if comparison.type or comparison.attributes:
            values = {name: value for name, value in comparison.attributes.items() if value is not None}
            unset_names = tuple(name for name in comparison.attributes if name not in values)
            changes.append(UpdateComponent(id, comparison.type, values, unset_names, etag=str(stored.version)))
        staging.insert_rows("updated_ids", [(id,)])
        staging.insert_rows("value_steps", [(number, msgspec.msgpack.encode(change)) for change in changes])
        staging.insert_rows(
            "link_steps",
            [(number, id, *link, False) for link in comparison.links_to_start]
            + [(number, id, *link, True) for link in comparison.links_to_end],
        )
        staging.insert_rows("hold_steps", [(number, id, *hold) for hold in comparison.holds])
