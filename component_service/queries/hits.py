"""Builds the Hit messages of a batch of recalled components. Siblings share their ancestors' reads and encodings."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter, itemgetter
from typing import NamedTuple

from msgspec import field

from common.concurrency import yield_to_event_loop
from common.store import Record, Store
from common.wire_format import encode_field_header
from component_service.domain.limits import MAX_MESSAGE_BYTES
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, MIN_TIME, to_timestamp
from component_service.queries.ancestry import Detachment, IdPath, read_ancestry
from component_service.storage.components import get_ancestor_path, require_components, transact_get_components
from component_service.storage.consistency import InconsistentReadError
from tracegrid.components.v1.components_pb2 import Hit, RecallResponse

DETACHMENTS_PER_YIELD = 5000

type HitTemplate = bytes
"""A serialized Hit without `id` and without the last element of `path`."""
type ComponentHits = tuple[str, Sequence[HitTemplate]]


class RecalledRow(Record, frozen=True):
    """The fields of a ComponentRecord that select and trace a recalled component."""

    id: str = field(name="ComponentId")
    type: str = field(default="", name="Type")
    lots: tuple[str, ...] = field(default=(), name="Lots")
    holds: tuple[str, ...] = field(default=(), name="Holds")
    parent_id: str | None = field(default=None, name="ParentId")
    linked_at: int = field(default=0, name="LinkedAt")
    since: int = field(default=MIN_TIME, name="Since")
    path: str = field(default="", name="Path")
    path_version: int = field(default=0, name="Stamp")
    ended_link_entry_count: int = field(default=0, name="LinkEntries")


type RecalledComponent = RecalledRow | ComponentRecord


class HitBuilder(NamedTuple):
    ancestor_type: str
    get_type: Callable[[str], str]

    def get_root_id(self, path: IdPath) -> str:
        """Return the last id in `path` whose type is `ancestor_type`, or else the first id."""
        if not self.ancestor_type:
            return path[0]
        return next((id for id in reversed(path) if self.get_type(id) == self.ancestor_type), path[0])

    def build_template(self, path: IdPath, detached_at: int | None = None) -> HitTemplate:
        root_id = self.get_root_id(path)
        left_at = None if detached_at is None else to_timestamp(detached_at)
        hit = Hit(root_id=root_id, root_type=self.get_type(root_id), current=detached_at is None, left_at=left_at)
        hit.path.extend(path[:-1])
        return hit.SerializeToString()

    def build_templates(self, current_path: IdPath, detachments: Sequence[Detachment]) -> list[HitTemplate]:
        """Return the current hit, then the former hits, oldest first. `detachments` must be sorted.

        An assembly that ever contained the component is on the current path, or on the path before some detachment. A
        detachment is reported if no later hit has its root, or has one of its assemblies. With `ancestor_type`, only
        assemblies of that type count, so a vehicle is not reported again for each truck that carried it.
        """
        root_ids, reported_ids = {self.get_root_id(current_path)}, set(current_path)
        former_templates = []
        for time, path in reversed(detachments):
            root_id = self.get_root_id(path)
            if root_id not in root_ids or any(
                id not in reported_ids and self.ancestor_type in ("", self.get_type(id)) for id in path
            ):
                root_ids.add(root_id)
                reported_ids.update(path)
                former_templates.append(self.build_template(path, time))
        return [self.build_template(current_path), *reversed(former_templates)]


class TracedBatch(NamedTuple):
    hits: list[ComponentHits]
    current_ancestors: list[ComponentRecord]


async def trace_components(store: Store, components: Sequence[RecalledComponent], ancestor_type: str) -> TracedBatch:
    """Raise InconsistentReadError if a link has changed since `components` were read."""
    groups = _group_siblings(components, ancestor_type)
    first_records = [_to_partial_record(group[0]) for group in groups]
    ancestry = await read_ancestry(store, first_records, MIN_TIME, AS_OF_LATEST)
    builder = HitBuilder(ancestor_type, lambda id: ancestry.components[id].type)
    templates_by_id: dict[str, list[HitTemplate]] = {}
    current_ancestors: dict[str, ComponentRecord] = {}
    unverified: list[RecalledComponent] = []
    detachment_count = 0
    for first_record, group in zip(first_records, groups, strict=True):
        *ancestors, _ = path = get_ancestor_path(ancestry.components, first_record)
        # As in `read_ancestry`, a record needs a second read if an ancestor's link is newer than its `path_version`.
        path_version = max([ancestor.linked_at for ancestor in ancestors], default=0)
        unverified += [component for component in group[1:] if component.path_version < path_version]
        current_ancestors |= {ancestor.id: ancestor for ancestor in ancestors}
        has_ended_link = any(record.ended_link_entry_count for record in path)
        detachments = sorted(ancestry.iter_detachments(first_record.id)) if has_ended_link else []
        templates_by_id |= _build_group_templates(builder, tuple([record.id for record in path]), group, detachments)
        if (detachment_count := detachment_count + len(detachments)) > DETACHMENTS_PER_YIELD:
            detachment_count = 0
            await yield_to_event_loop()
    await _verify_unchanged(store, unverified)
    hits: list[ComponentHits] = [(component.id, templates_by_id[component.id]) for component in components]
    return TracedBatch(hits, list(current_ancestors.values()))


def iter_responses(hits: Iterable[ComponentHits]) -> Iterator[bytes]:
    """Yield serialized RecallResponse messages. Joining bytes is faster than adding Hit messages."""
    split_hit = cache(_split_hit)
    response = bytearray()
    for id, templates in hits:
        encoded_id = id.encode()
        for template in templates:
            if len(response) >= MAX_MESSAGE_BYTES:
                yield bytes(response)
                response.clear()
            response += encoded_id.join(split_hit(template, len(encoded_id)))
    if response:
        yield bytes(response)


def _split_hit(template: HitTemplate, id_bytes: int) -> tuple[bytes, bytes, bytes]:
    """Return the bytes of one element of `RecallResponse.hits` before, between and after the two copies of its id."""
    id_header = encode_field_header(Hit.ID_FIELD_NUMBER, id_bytes)
    infix = template + encode_field_header(Hit.PATH_FIELD_NUMBER, id_bytes)
    hit_bytes = len(id_header) + len(infix) + 2 * id_bytes
    return encode_field_header(RecallResponse.HITS_FIELD_NUMBER, hit_bytes) + id_header, infix, b""


def _to_partial_record(component: RecalledComponent) -> ComponentRecord:
    """Return a record with only the fields from which ancestor paths are derived."""
    return ComponentRecord(
        component.id,
        component.type,
        parent_id=component.parent_id,
        linked_at=component.linked_at,
        since=component.since,
        path=component.path,
        path_version=component.path_version,
        ended_link_entry_count=component.ended_link_entry_count,
    )


def _group_siblings(components: Iterable[RecalledComponent], ancestor_type: str) -> list[list[RecalledComponent]]:
    """Group the children of each parent that have had no other link, earliest link first. Others are groups of one."""
    siblings_by_parent: defaultdict[str, list[RecalledComponent]] = defaultdict(list)
    groups = []
    for component in components:
        parent_id = component.parent_id
        if parent_id is None or component.ended_link_entry_count or (ancestor_type and component.type == ancestor_type):
            groups.append([component])
        else:
            siblings_by_parent[parent_id].append(component)
    return groups + [sorted(siblings, key=attrgetter("since")) for siblings in siblings_by_parent.values()]


def _build_group_templates(
    builder: HitBuilder, current_path: IdPath, group: list[RecalledComponent], detachments: list[Detachment]
) -> dict[str, list[HitTemplate]]:
    """`detachments` are those of `group[0]`. A sibling has the ones after the start of its own link."""
    all_templates = builder.build_templates(current_path, detachments)
    templates_by_id = dict.fromkeys([component.id for component in group], all_templates)
    if detachments and len(group) > 1:
        build_suffix = cache(lambda index: builder.build_templates(current_path, detachments[index:]))
        for sibling in group[1:]:
            if index := bisect_right(detachments, sibling.since, key=itemgetter(0)):
                templates_by_id[sibling.id] = build_suffix(index)
    return templates_by_id


async def _verify_unchanged(store: Store, components: Sequence[RecalledComponent]) -> None:
    current_records = require_components(await transact_get_components(store, [record.id for record in components]))
    for earlier, current in zip(components, current_records, strict=True):
        if current.linked_at != earlier.linked_at or current.ended_link_entry_count:
            raise InconsistentReadError(f"the ancestor path of {current.id!r}")
