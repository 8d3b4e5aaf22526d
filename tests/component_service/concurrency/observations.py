"""The simulation's read queries. A query returns observations, each of which must match a single model state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.errors import NotFound
from tests.component_service.concurrency.cluster import to_timestamp
from tests.component_service.concurrency.model import AS_OF_LATEST, ModelEvent, require_condition
from tracegrid.components.v1 import components_pb2 as pb


class Observation(NamedTuple):
    value: Any
    get_expected: Callable
    """Returns the expected `value` for a model state."""
    subtree_root_id: str | None = None
    """Set if `value` depends on the descendants of this component."""


def normalize_hold_id(hold_id):
    """Return the model's id for a hold. The model names every scrap hold "scrap"."""
    return "scrap" if hold_id.startswith("scrap-") else hold_id


def _observe_component(component, time=AS_OF_LATEST):
    """Observe the fields of one record, which must all match one state, independently of other records."""

    def get_expected(state):
        expected = state.get_component(component.id)
        depths = [depth for _, depth in state.get_descendant_links(component.id)]
        return (
            *expected.get_values_at(time),
            str(expected.version),
            depths.count(1),
            len(depths),
            state.count_subtree_holds(component.id),
        )

    value = (
        component.type,
        dict(component.attributes),
        component.etag,
        component.child_count,
        component.descendant_count,
        component.held_below,
    )
    return Observation(value, get_expected, component.id)


@dataclass
class ReadQuery:
    id: str
    time: int = AS_OF_LATEST

    @property
    def as_of(self):
        return None if self.time == AS_OF_LATEST else to_timestamp(self.time)

    def require_target(self, state):
        """Raise NotFound if `id` does not exist in `state`."""
        state.get_component(self.id)

    def make_observation(self, value, get_expected, *, reads_descendants=False):
        def get_expected_if_found(state):
            self.require_target(state)
            return get_expected(state)

        return Observation(value, get_expected_if_found, self.id if reads_descendants else None)


class ComponentQuery(ReadQuery):
    async def observe_server(self, server):
        component = (await server.call_rpc("GetComponent", id=self.id, as_of=self.as_of)).component

        def get_link_and_lots(state):
            link = state.get_link(self.id, self.time)
            return (link.parent_id, link.slot) if link else ("", ""), state.components[self.id].lots

        link_and_lots = (component.parent_id, component.slot), tuple(component.lots)
        return [_observe_component(component, self.time), self.make_observation(link_and_lots, get_link_and_lots)]


class ChildrenQuery(ReadQuery):
    async def observe_server(self, server):
        children = (await server.call_rpc("ListChildren", id=self.id, as_of=self.as_of)).children

        def get_child_links(state):
            descendant_links = state.get_descendant_links(self.id, self.time)
            return [(link.id, link.parent_id, link.slot) for link, depth in descendant_links if depth == 1]

        child_links = [(child.id, child.parent_id, child.slot) for child in children]
        return [
            self.make_observation(child_links, get_child_links, reads_descendants=True),
            *[_observe_component(child, self.time)._replace(subtree_root_id=self.id) for child in children],
        ]


class SubtreeQuery(ReadQuery):
    async def observe_server(self, server):
        responses = await server.call_rpc("GetSubtree", id=self.id, as_of=self.as_of)
        descendants = [component for response in responses for component in response.parts]

        def get_links(state):
            descendant_links = state.get_descendant_links(self.id, self.time)
            return [(link.id, link.parent_id, link.slot, depth) for link, depth in descendant_links]

        links = [(component.id, component.parent_id, component.slot, component.depth) for component in descendants]
        type_observations = [
            Observation(
                component.type,
                lambda state, id=component.id: state.get_component(id).get_values_at(self.time)[0],
                self.id,
            )
            for component in descendants
        ]
        return [self.make_observation(links, get_links, reads_descendants=True), *type_observations]


class LineageQuery(ReadQuery):
    async def observe_server(self, server):
        ancestors = (await server.call_rpc("GetLineage", id=self.id, as_of=self.as_of)).ancestors
        path = (*[ancestor.id for ancestor in ancestors], self.id)
        return [
            self.make_observation(path, lambda state: state.get_path(self.id, self.time)),
            *[_observe_component(ancestor, self.time) for ancestor in ancestors],
        ]


class HoldsQuery(ReadQuery):
    async def observe_server(self, server):
        holds = await server.list_holds(self.id)

        def get_held_paths(state):
            return sorted(
                (state.get_path(id), hold_id)
                for id in state.get_subtree_ids(self.id)
                for hold_id in state.components[id].holds
            )

        held_paths = sorted((tuple(hold.path), normalize_hold_id(hold.hold_id)) for hold in holds)
        return [self.make_observation(held_paths, get_held_paths, reads_descendants=True)]


class HistoryQuery(ReadQuery):
    async def observe_server(self, server):
        events, page_token = [], None
        while page_token != "":
            page = await server.call_rpc("ListHistory", id=self.id, page_size=9, page_token=page_token)
            recorded_events = [event for event in page.events if not event.inferred]
            events += [model_event for event in recorded_events for model_event in self._to_model_events(event)]
            page_token = page.next_page_token
        assert events == sorted(events, key=lambda event: event.recorded_at)

        def get_events(state):
            return sorted(event for event in state.events if event.id == self.id)

        return [self.make_observation(sorted(events), get_events)]

    def _to_model_events(self, event):
        """Yield one model event per child of `event`, or a single one if it lists no children."""
        kind = pb.EventKind.Name(event.kind).removeprefix("EVENT_KIND_")
        is_hold_event = kind in ("HELD", "RELEASED")
        field_names = ["hold_id"] if is_hold_event else ["lot_id", "new_id", "old_id", "parent_id", "slot"]
        event_fields = {name: getattr(event, name) for name in field_names}
        occurred_at = 0 if is_hold_event else event.occurred_at.ToMicroseconds()
        for fields in [{"child": child.id, "slot": child.slot} for child in event.children] or [event_fields]:
            details = sorted((name, value) for name, value in fields.items() if value)
            yield ModelEvent(self.id, event.recorded_at.ToMicroseconds(), kind, occurred_at, details)


def _group_hits_by_id(responses):
    hits_by_id = {}
    for response in responses:
        for hit in response.hits:
            hits_by_id.setdefault(hit.id, []).append((tuple(hit.path), hit.left_at.ToMicroseconds()))
    return hits_by_id


class ComponentRecallQuery(ReadQuery):
    async def observe_server(self, server):
        hits_by_id = _group_hits_by_id(await server.call_rpc("Recall", ids=[self.id]))
        return [self.make_observation(sorted(hits_by_id[self.id]), lambda state: state.get_recall_hits(self.id))]


@dataclass
class LotRecallQuery(ReadQuery):
    """A lot recall is not a snapshot: the hits and the lot membership of every component are separate observations."""

    candidate_ids: tuple = ()

    def require_target(self, state):
        require_condition(self.id in state.lot_ids, NotFound)

    async def observe_server(self, server):
        hits_by_id = _group_hits_by_id(await server.call_rpc("Recall", lot_id=self.id))

        def is_in_lot(state, id):
            return id in state.components and self.id in state.get_lot_closure(state.components[id].lots)

        membership_observations = [
            Observation(id in hits_by_id, lambda state, id=id: is_in_lot(state, id)) for id in self.candidate_ids
        ]
        hit_observations = []
        for id, hits in hits_by_id.items():
            # A component that moves during the call can have further current hits, each from a later snapshot.
            later_hits = [hit for hit in hits[1:] if not hit[1]]
            traced_hits = sorted([hits[0], *[hit for hit in hits if hit[1]]])
            hit_observations.append(Observation(traced_hits, lambda state, id=id: state.get_recall_hits(id)))
            hit_observations += [Observation(path, lambda state, id=id: state.get_path(id)) for path, _ in later_hits]
        return membership_observations + hit_observations


CURRENT_STATE_QUERIES = [
    ComponentQuery,
    ChildrenQuery,
    SubtreeQuery,
    LineageQuery,
    HoldsQuery,
    HistoryQuery,
    ComponentRecallQuery,
]
AS_OF_QUERIES = [ComponentQuery, ChildrenQuery, SubtreeQuery, LineageQuery]


def generate_query(simulation):
    if simulation.sample_bool(0.1):
        return LotRecallQuery(simulation.random.choice(simulation.lot_ids), candidate_ids=tuple(simulation.ids))
    if simulation.sample_bool(0.25):
        return simulation.random.choice(AS_OF_QUERIES)(simulation.sample_id(), simulation.sample_time())
    return simulation.random.choice([*CURRENT_STATE_QUERIES, SubtreeQuery, LineageQuery])(simulation.sample_id())
