"""A sequential reference model of the component service.

It has no concurrency control, checksums or stored paths.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from common.errors import Aborted, AlreadyExists, FailedPrecondition, NotFound
from component_service.domain.scans import Scan, ScanKind, is_repeat_of_withdrawn, withdraw_scan
from tests.component_service.concurrency.link_model import (
    MAX_TIME,
    ModelLink,
    derive_component,
    derive_links,
    is_history_valid,
    put_replacement_scans,
    put_scan,
)

AS_OF_LATEST = MAX_TIME - 1


class ModelComponent(NamedTuple):
    type: str
    attributes: dict
    version: int = 1
    lots: tuple = ()
    holds: frozenset = frozenset()
    updates: tuple = ()
    """(event time, type, attributes) in the order recorded, starting with the creation."""
    scrapped_at: int = 0

    def get_values_at(self, time):
        """Return the type and the attributes."""
        type, attributes = "", {}
        for update_time, new_type, new_attributes in sorted(self.updates, key=lambda update: update[0]):
            if update_time <= time:
                type, attributes = new_type or type, attributes | new_attributes
        return type, attributes


class ModelHold(NamedTuple):
    lot_id: str = ""
    ids: tuple = ()
    is_open: bool = True
    placed_at: int = 0


class ModelEvent(NamedTuple):
    id: str
    recorded_at: int
    kind: str
    occurred_at: int
    details: list
    """The sorted (name, value) pairs of the non-empty fields."""


def require_condition(condition, error_type=FailedPrecondition):
    if not condition:
        raise error_type("the model rejects the request")


@dataclass
class ModelState:
    components: dict = field(default_factory=dict)
    links: list = field(default_factory=list)
    """Active and ended links. A voided link is deleted."""
    scans: dict = field(default_factory=dict)
    parent_ids: set = field(default_factory=set)
    """The id of every component that has, or ever had, a child."""
    lot_ids: set = field(default_factory=set)
    source_links: set = field(default_factory=set)
    """(lot_id, source_id) pairs."""
    membership_times: dict = field(default_factory=dict)
    """The latest event time of each (id, lot_id)."""
    holds: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    clock: int = 0
    occurred_at: int | None = None
    wall_time: int = 0

    @property
    def event_time(self):
        return self.occurred_at or self.wall_time

    def apply_write(self, rpc_name, clock, occurred_at=None, wall_time=0, **fields):
        """Return a copy of this state with the write applied, or raise the error that the service should return."""
        collections = [getattr(self, name).copy() for name in list(self.__dataclass_fields__)[:-3]]
        state = ModelState(*collections, clock, occurred_at, wall_time)
        WRITE_HANDLERS[rpc_name](state, **fields)
        return state

    # Writes. These mutate the state, so call them through `apply_write`.

    def create_components(self, components):
        for component in components:
            require_condition(component["id"] not in self.components, AlreadyExists)
            self.components[component["id"]] = ModelComponent(
                component["type"], {}, updates=((0, component["type"], {}),)
            )
            self._log_event(component["id"], "CREATED")
            if component["parent_id"]:
                self._attach_child(component["id"], component["parent_id"], component["slot"])

    def update_components(self, updates):
        for update in updates:
            original = self.get_component(update["id"])
            require_condition(update["etag"] in ("", str(original.version)), Aborted)
            time = self.occurred_at or max(self.wall_time, *[time for time, _, _ in original.updates])
            updated = original._replace(updates=(*original.updates, (time, update["type"], update["set"])))
            type, attributes = updated.get_values_at(MAX_TIME)
            version = original.version + ((type, attributes) != (original.type, original.attributes))
            self.components[update["id"]] = updated._replace(type=type, attributes=attributes, version=version)
            self._log_event(update["id"], "UPDATED", time)

    def attach_children(self, parent_id, children):
        for child in children:
            self._attach_child(child["id"], parent_id, child["slot"])

    def remove_component(self, id, parent_id, void, scrap):
        self.get_component(id)
        if parent_id or void or not scrap or self._find_parent(id, self._get_detach_time(id)):
            self._detach_child(id, parent_id, void)
        if scrap:
            self._scrap_component(id)

    def replace_component(self, old_id, new_id, void, scrap, parent_id=""):
        self.get_component(old_id)
        self.get_component(new_id)
        self._detach_child(old_id, parent_id, void, new_id)
        if scrap:
            self._scrap_component(old_id)

    def record_lot(self, lot_id, ids, made_from, void):
        self.lot_ids |= {lot_id, *made_from}
        for source_id in made_from:
            if void:
                require_condition((lot_id, source_id) in self.source_links)
                self.source_links.remove((lot_id, source_id))
            else:
                require_condition(lot_id not in self.get_lot_closure([source_id]))
                self.source_links.add((lot_id, source_id))
        for id in ids:
            component = self.get_component(id)
            last_time = self.membership_times.get((id, lot_id), 0)
            self.membership_times[id, lot_id] = max(last_time, self.event_time)
            self._log_event(id, "LOT_VOIDED" if void else "LOT_RECORDED", lot_id=lot_id)
            if self.occurred_at and self.occurred_at < last_time:
                continue
            if void:
                require_condition(lot_id in component.lots)
                remaining_lots = tuple(other_id for other_id in component.lots if other_id != lot_id)
                self.components[id] = component._replace(lots=remaining_lots)
            elif lot_id not in component.lots:
                self.components[id] = component._replace(lots=(*component.lots, lot_id))

    def place_hold(self, hold_id, lot_id, ids):
        require_condition(not lot_id or lot_id in self.lot_ids, NotFound)
        self.holds[hold_id] = ModelHold(lot_id, tuple(ids), placed_at=self.event_time)
        self.reconcile_holds({id: self.get_component(id).holds | {hold_id} for id in ids})

    def release_hold(self, hold_id):
        require_condition(hold_id in self.holds, NotFound)
        self.holds[hold_id] = self.holds[hold_id]._replace(is_open=False)

    def reconcile_holds(self, hold_ids_by_component):
        """Set the holds of components. The service does this in transactions that follow the triggering write."""
        for id, hold_ids in hold_ids_by_component.items():
            component = self.get_component(id)
            for hold_id in component.holds ^ hold_ids:
                self._log_event(id, "HELD" if hold_id in hold_ids else "RELEASED", 0, hold_id=hold_id)
            self.components[id] = component._replace(holds=frozenset(hold_ids))

    def _attach_child(self, id, parent_id, slot):
        self.get_component(id)
        active_link = self.get_link(id)
        if active_link and active_link[1:3] == (parent_id, slot) and self.occurred_at is None:
            return
        self.get_component(parent_id)
        slot_links = [link for link in self.links if slot and (link.parent_id, link.slot) == (parent_id, slot)]
        slot_times = [time for link in slot_links for time in (link.since, link.until) if time != MAX_TIME]
        time = self.occurred_at or self._get_attach_time(id, parent_id, max([self.wall_time, *slot_times]))
        scan = Scan(ScanKind.ATTACH, id, parent_id, time, self.clock, slot)
        if derive_component(self.scans, self.links, id, scan).find_link(scan):  # otherwise a void cancels it
            link = self.get_link(id, time)
            if link and link[1:4] == (parent_id, slot, time):
                return
            if not link or link[1:3] != (parent_id, slot):
                if is_repeat_of_withdrawn(scan, [other for other in self.scans.values() if other.id == id]):
                    scan = replace(scan, withdrawn=True)
                else:
                    require_condition(not link or self._is_corrected_from(id, time))
                    self._require_not_held(id)
        put_scan(self.scans, scan)
        self._derive_links(id)
        self.parent_ids.add(parent_id)
        self._log_event(id, "FITTED", time, parent_id=parent_id, slot=slot)
        self._log_event(parent_id, "CHILDREN_FITTED", time, child=id, slot=slot)

    def _detach_child(self, id, named_parent_id, void, new_id=""):
        if named_parent_id:
            self.get_component(named_parent_id)
        time = self._get_detach_time(id, new_id)
        parent_id = named_parent_id or (
            self._find_voided_parent(id, time, new_id) if void else self._find_parent(id, time)
        )
        scan = Scan(ScanKind.VOID if void else ScanKind.DETACH, id, parent_id, time, self.clock, other_id=new_id)
        require_condition(link := derive_component(self.scans, self.links, id, scan).targets.get(scan.key))
        if void and self.occurred_at is None:
            flags = {"is_replaced": bool(new_id), "has_detach": link.has_detach}
            for cancelled_scan in link.scans:
                put_scan(self.scans, withdraw_scan(cancelled_scan, min(time, link.until), **flags))
        else:
            put_scan(self.scans, scan)
        kind = "VOIDED" if void else "REPLACED" if new_id else "REMOVED"
        self._log_event(id, kind, time, parent_id=parent_id, slot=link.slot, new_id=new_id)
        self._log_event(parent_id, f"CHILD_{kind}", time, old_id=id, slot=link.slot, new_id=new_id)
        if new_id:
            since = link.since if void else time
            if not void:
                other_link = self.get_link(new_id, since)
                require_condition(not other_link or other_link[1:4] == (parent_id, link.slot, since))
                self._require_not_held(new_id)
            put_replacement_scans(self.scans, scan, link)
            self._log_event(new_id, "FITTED", since, parent_id=parent_id, slot=link.slot, old_id=id)
        self._derive_links(*filter(None, (new_id, id)))

    def _derive_links(self, *ids):
        self.links = derive_links(self.scans, self.links, ids)
        require_condition(is_history_valid(self.links))

    def _find_parent(self, id, time):
        links = [link for link in self.links if link.id == id and link.since <= time]
        ending_links = [link for link in links if link.inferred and link.since < link.until == time]
        return next(
            (link.parent_id for link in (*ending_links, *links) if link in ending_links or time < link.until), ""
        )

    def _is_corrected_from(self, id, time):
        """Return whether the link at `time` is from a void Replace that is dated no earlier."""
        attaches = derive_component(self.scans, self.links, id).find_link_at(time).scans
        voids = [self.scans.get((attach.other_id, attach.clock, ScanKind.VOID)) for attach in attaches]
        return any(void and time <= void.time for void in voids)

    def _find_voided_parent(self, id, time, new_id):
        """The second void Replace of a swap names the link that the first one displaced."""
        links = derive_component(self.scans, self.links, id).links
        for index, link in enumerate(links):
            if link.since <= time < link.until:
                is_swap = any(scan.is_correction and scan.other_id == new_id for scan in link.scans)
                is_displacing = index and links[index - 1].inferred and links[index - 1].until == link.since
                return links[index - 1].parent_id if is_swap and is_displacing else link.parent_id
        return ""

    def _get_last_scan_time(self, id):
        link = self.get_link(id)
        return max(link.since if link else 0, derive_component(self.scans, self.links, id).in_order_from)

    def _get_attach_time(self, id, parent_id, min_time):
        time = max(min_time, self._get_last_scan_time(id))
        other_links = [link for link in self.links if link.id != id]
        if id in self.parent_ids and not is_history_valid([*other_links, ModelLink(id, parent_id, "", time)]):
            timelines = [derive_component(self.scans, self.links, ancestor) for ancestor in self.get_path(parent_id)]
            return max(time, *[timeline.in_order_from for timeline in timelines])
        return time

    def _get_detach_time(self, id, new_id=""):
        time, link = max(self.wall_time, self._get_last_scan_time(id)), self.get_link(id)
        return self.occurred_at or (self._get_attach_time(new_id, link.parent_id, time) if new_id and link else time)

    def _require_not_held(self, id):
        """A component that entered the subtree after the event time is exempt."""
        component, time = self.components[id], self.occurred_at or MAX_TIME
        for hold_id in component.holds:
            if hold_id == "scrap":
                require_condition(time < component.scrapped_at)
            elif (hold := self.holds[hold_id]).is_open:
                require_condition(time < hold.placed_at)
        for link in self.links:
            if link.parent_id == id and link.until == MAX_TIME and link.since <= time:
                self._require_not_held(link.id)

    def _scrap_component(self, id):
        if "scrap" not in (component := self.components[id]).holds:
            self.components[id] = component._replace(holds=component.holds | {"scrap"}, scrapped_at=self.event_time)
            self._log_event(id, "SCRAPPED")

    def _log_event(self, id, kind, occurred_at=None, **details):
        details = sorted((name, value) for name, value in details.items() if value)
        if occurred_at is None:
            occurred_at = self.event_time
        self.events.append(ModelEvent(id, self.clock, kind, occurred_at, details))

    # Queries.

    def get_component(self, id):
        require_condition(id in self.components, NotFound)
        return self.components[id]

    def get_link(self, id, time=AS_OF_LATEST):
        return next((link for link in self.links if link.id == id and link.is_active_at(time)), None)

    def get_path(self, id, time=AS_OF_LATEST):
        link = self.get_link(id, time)
        return (*self.get_path(link.parent_id, time), id) if link else (id,)

    def get_descendant_links(self, id, time=AS_OF_LATEST, depth=1):
        """Return (link, depth) pairs in depth-first order."""
        child_links = sorted(link for link in self.links if link.parent_id == id and link.is_active_at(time))
        return [
            pair
            for link in child_links
            for pair in [(link, depth), *self.get_descendant_links(link.id, time, depth + 1)]
        ]

    def get_subtree_ids(self, id):
        """Return `id` and the ids of its descendants."""
        return [id, *[link.id for link, _ in self.get_descendant_links(id)]]

    def count_subtree_holds(self, id):
        return sum(len(self.components[subtree_id].holds) for subtree_id in self.get_subtree_ids(id))

    def get_lot_closure(self, lot_ids):
        """Return `lot_ids` and the ids of their transitive source lots."""
        source_ids = {source_id for lot_id, source_id in self.source_links if lot_id in lot_ids}
        return {*lot_ids, *self.get_lot_closure(source_ids)} if source_ids else set(lot_ids)

    def hold_applies(self, id, hold_id):
        hold = self.holds.get(hold_id)
        lot_ids = self.get_lot_closure(self.components[id].lots) if id in self.components else ()
        return bool(hold and hold.is_open and (id in hold.ids or hold.lot_id in lot_ids))

    def get_recall_hits(self, id):
        """Return (path, left_at) pairs: the current path with 0, and each last path with a new root or assembly."""
        current_path, detachments = self.get_path(id), []
        for link in self.links:
            last_active_time = link.until - 1
            if link.until != MAX_TIME and link.id in (path := self.get_path(id, last_active_time)):
                former_path = self.get_path(link.parent_id, last_active_time) + path[path.index(link.id) :]
                detachments.append((link.until, former_path))
        hits = [(current_path, 0)]
        for until, path in sorted(detachments, reverse=True):
            is_new_root = all(path[0] != hit_path[0] for hit_path, _ in hits)
            if is_new_root or set(path).difference(*[hit_path for hit_path, _ in hits]):
                hits.append((path, until))
        return sorted(hits)


RECONCILE_HOLDS = "ReconcileHolds"  # Not an RPC: a transaction of a hold task.

WRITE_HANDLERS = {
    "CreateComponents": ModelState.create_components,
    "UpdateComponents": ModelState.update_components,
    "Assemble": ModelState.attach_children,
    "Remove": ModelState.remove_component,
    "Replace": ModelState.replace_component,
    "RecordLot": ModelState.record_lot,
    "PlaceHold": ModelState.place_hold,
    "ReleaseHold": ModelState.release_hold,
    RECONCILE_HOLDS: ModelState.reconcile_holds,
}
