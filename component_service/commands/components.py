"""Changes to components and their links."""

from msgspec import field
from msgspec.structs import replace

from common.errors import Aborted, AlreadyExists
from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.holds import scrap_component
from component_service.commands.links import (
    Detachment,
    attach_component,
    detach_component,
    find_parent_at_event_time,
    try_add_new_child,
)
from component_service.commands.lots import AddComponentToLot
from component_service.commands.read_set import ReadSet
from component_service.domain import limits
from component_service.domain.ledger_entries import AuditEntry, ChildrenEntry, LinkStart, SubmittedUpdate, UpdateEvent
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import MIN_TIME
from component_service.domain.updates import (
    apply_update,
    compute_record_at,
    decode_updates,
    exclude_superseded,
    get_submitted_update,
    may_have_updates_after,
)


class CreateComponent(Change, frozen=True, gc=False, tag="Create"):
    """The parent must be stored, or created earlier in the same write. `occurred_at` overrides that of the write."""

    id: str = field(name="id")
    type: str = field(default="", name="type")
    parent_id: str = field(default="", name="parent_id")
    slot: str = field(default="", name="slot")
    attributes: dict[str, str] = field(default_factory=dict, name="attributes")
    lots: tuple[str, ...] = field(default=(), name="lots")
    occurred_at: int | None = field(default=None, name="occurred_at")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        read_set.lot_ids.update(self.lots)
        if self.parent_id:
            _declare_parent_reads(read_set, self.parent_id, self.slot)

    def apply_to(self, builder: TransactionBuilder) -> None:
        if builder.has_component(self.id):
            raise AlreadyExists(
                f"a component with the id {self.id!r} already exists", reason="COMPONENT_EXISTS", ids=[self.id]
            )
        occurred_at = builder.context.occurred_at if self.occurred_at is None else self.occurred_at
        made_at, clock = builder.wall_time if occurred_at is None else occurred_at, builder.clock
        start = LinkStart(self.id, self.type, self.slot, made_at)
        entry_number = try_add_new_child(builder, self.parent_id, start) if self.parent_id else 0
        builder.components[self.id] = ComponentRecord(
            self.id,
            self.type,
            self.attributes,
            created_at=clock,
            created_by=builder.context.principal,
            made_at=made_at,
            parent_id=self.parent_id if entry_number else None,
            slot=self.slot if entry_number else "",
            linked_at=clock,
            since=made_at if entry_number else MIN_TIME,
            attach_entry_number=entry_number,
            clock=clock,
        )
        if self.parent_id and not entry_number:
            attach_component(builder, self.id, self.parent_id, self.slot, occurred_at)
        for lot_id in self.lots:
            AddComponentToLot(self.id, lot_id).apply_to(builder)


class CreateAbsentComponent(CreateComponent, frozen=True, gc=False, tag="Create"):
    """Its caller has just found that `id` is not stored, so only the transaction's condition checks that again."""

    def declare_reads(self, read_set: ReadSet) -> None:
        if self.lots or self.parent_id not in read_set.absent_ids:
            CreateComponent.declare_reads(self, read_set)
        else:  # a new parent is already declared, and has no stored slots
            read_set.component_ids.add(self.id)
        read_set.absent_ids.add(self.id)


class AttachComponent(Change, frozen=True, tag="Fit"):
    id: str = field(name="id")
    parent_id: str = field(name="parent_id")
    slot: str = field(default="", name="slot")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        read_set.hold_check_ids.add(self.id)
        _declare_parent_reads(read_set, self.parent_id, self.slot)

    def apply_to(self, builder: TransactionBuilder) -> None:
        attach_component(builder, self.id, self.parent_id, self.slot, builder.context.occurred_at)


class RemoveComponent(Change, frozen=True, tag="Remove"):
    """The result is the id of the former parent, which is empty if an unattached component is scrapped."""

    id: str = field(name="id")
    parent_id: str = field(default="", name="parent_id")
    void: bool = field(default=False, name="void")
    scrap: bool = field(default=False, name="scrap")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        if self.parent_id:
            read_set.component_ids.add(self.parent_id)

    def apply_to(self, builder: TransactionBuilder) -> str:
        is_scrap_only = self.scrap and not (self.parent_id or self.void or find_parent_at_event_time(builder, self.id))
        parent_id = "" if is_scrap_only else detach_component(builder, Detachment(self.id, self.parent_id, self.void))
        if self.scrap:
            scrap_component(builder, self.id)
        return parent_id


class ReplaceComponent(Change, frozen=True, tag="Replace"):
    """The result is the id of the parent."""

    old_id: str = field(name="old_id")
    new_id: str = field(name="new_id")
    void: bool = field(default=False, name="void")
    scrap: bool = field(default=False, name="scrap")
    parent_id: str = field(default="", name="parent_id")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.update(filter(None, (self.old_id, self.new_id, self.parent_id)))
        read_set.hold_check_ids.add(self.new_id)

    def apply_to(self, builder: TransactionBuilder) -> str:
        parent_id = detach_component(builder, Detachment(self.old_id, self.parent_id, self.void, self.new_id))
        if self.scrap:
            scrap_component(builder, self.old_id)
        return parent_id


class UpdateComponent(Change, frozen=True, tag="Edit"):
    """The result is the component's etag after the update."""

    id: str = field(name="id")
    type: str = field(default="", name="type")
    set: dict[str, str] = field(default_factory=dict, name="set")
    unset: tuple[str, ...] = field(default=(), name="unset")
    etag: str = field(default="", name="etag")

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)

    def apply_to(self, builder: TransactionBuilder) -> str:
        component = builder.get_component(self.id)
        if self.etag and self.etag != str(component.version):
            message = f"{self.id!r} has changed since the etag {self.etag!r} was read"
            raise Aborted(message, reason="ETAG_MISMATCH", ids=[self.id])
        time = builder.event_time
        may_be_late = may_have_updates_after(component, time)
        recorded = decode_updates(builder.get_stored_audit_entries(self.id)) if may_be_late else []
        last_time = max([time, *[update.time for update in recorded]])
        if builder.context.occurred_at is None:
            time = last_time
        submitted = self._build_submitted_update(
            compute_record_at(component, recorded, time) if time < last_time else component
        )
        updated = apply_update(component, exclude_superseded(submitted, time, recorded))
        limits.validate_attributes(f"the attributes of {self.id!r}", updated.attributes)

        entry = builder.get_or_add_sequenced_entry(self.id, AuditEntry)
        entry.events.append(_build_update_event(component, updated, submitted))
        if time != builder.event_time:
            entry.context = replace(entry.context, occurred_at=time)
        # A superseded type is still the type at its own event time, which a traversal learns from this entry.
        if component.parent_id is not None and self.type and (updated.type != component.type or time < last_time):
            builder.get_or_add_sequenced_entry(component.parent_id, ChildrenEntry).type_changes[self.id] = updated.type
        version = component.version + (updated != component)
        builder.update_component(
            self.id, type=updated.type, attributes=updated.attributes, version=version, updated_at=last_time
        )
        return str(version)

    def _build_submitted_update(self, previous: ComponentRecord) -> SubmittedUpdate:
        attributes = previous.attributes
        previous_attributes = {name: attributes[name] for name in (*self.set, *self.unset) if name in attributes}
        previous_type = previous.type if self.type else ""
        return SubmittedUpdate(self.type, self.set, sorted(self.unset), previous_type, previous_attributes)


def _build_update_event(old: ComponentRecord, new: ComponentRecord, submitted: SubmittedUpdate) -> UpdateEvent:
    event = UpdateEvent(
        types=None if new.type == old.type else (old.type, new.type),
        before=dict(old.attributes.items() - new.attributes.items()),
        after=dict(new.attributes.items() - old.attributes.items()),
    )
    if get_submitted_update(event) != submitted:
        event.submitted = submitted
    return event


def _declare_parent_reads(read_set: ReadSet, parent_id: str, slot: str) -> None:
    read_set.component_ids.add(parent_id)
    if slot:
        read_set.slots.add((parent_id, slot))
