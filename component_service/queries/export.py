"""ExportComponents. It streams a consistent snapshot of one subtree's links, or a scan of all components."""

from collections.abc import AsyncGenerator, Sequence
from itertools import batched

from common.store import Store
from component_service.domain.limits import MAX_COMPONENTS_PER_GET
from component_service.domain.links import Link, replay_links
from component_service.domain.records import COMPONENTS, ComponentRecord, TreeRow
from component_service.domain.timestamps import MIN_TIME, to_timestamp
from component_service.queries.export_holds import HoldExporter
from component_service.queries.responses import batch_by_message_size
from component_service.queries.subtree import SubtreeReader
from component_service.storage.components import get_component, get_linked_components
from component_service.storage.consistency import InconsistentReadError, retry_until_consistent
from component_service.storage.holds import read_pending_holds
from component_service.storage.ledger import read_ended_links
from tracegrid.components.v1.components_pb2 import ExportComponentsResponse, Row


async def export_all(store: Store) -> AsyncGenerator[ExportComponentsResponse]:
    hold_exporter = HoldExporter(store, await read_pending_holds(store))
    async for components in store.iter_pages(COMPONENTS):
        rows = [_build_row(component, component.parent_id, component.slot, component.since) for component in components]
        await hold_exporter.add_holds(rows, components)
        for batch in batch_by_message_size(rows):
            yield ExportComponentsResponse(rows=batch)


async def export_subtree(store: Store, reader: SubtreeReader, id: str) -> AsyncGenerator[ExportComponentsResponse]:
    hold_exporter = HoldExporter(store, await read_pending_holds(store))
    root = await get_component(store, id)
    subtree = await reader.read_ordered_subtree(root)
    root_row = _build_row(root, None, "", MIN_TIME)
    await hold_exporter.add_holds([root_row], [root])
    yield ExportComponentsResponse(rows=[root_row])
    for links in batched(subtree.rows, MAX_COMPONENTS_PER_GET, strict=False):
        for batch in batch_by_message_size(await retry_until_consistent(_read_rows, store, hold_exporter, links)):
            yield ExportComponentsResponse(rows=batch)


async def _read_rows(store: Store, hold_exporter: HoldExporter, links: Sequence[TreeRow | Link]) -> list[Row]:
    """Return one row per link. If a component moved after `links` were read, its ledger has the link's `since`."""
    pairs = list(zip(links, await get_linked_components(store, [link.id for link in links]), strict=True))
    moved_components = [component for link, component in pairs if component.linked_at != link.linked_at]
    ended_links = await read_ended_links(store, moved_components)
    rows = []
    for link, component in pairs:
        stored_link = replay_links(component, ended_links.get(component.id, ())).get(link.linked_at)
        if stored_link is None:
            raise InconsistentReadError(f"component {component.id!r}")
        rows.append(_build_row(component, link.parent_id, link.slot, stored_link.since))
    await hold_exporter.add_holds(rows, [component for _, component in pairs])
    return rows


def _build_row(component: ComponentRecord, parent_id: str | None, slot: str, since: int) -> Row:
    return Row(
        id=component.id,
        type=component.type,
        parent_id=parent_id or "",
        slot=slot,
        attributes=component.attributes,
        occurred_at=to_timestamp(since if parent_id or component.parent_id else component.made_at),
        lots=component.lots,
    )
