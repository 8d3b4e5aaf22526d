"""Changes that only a repair makes. TransactionWriter commits them, and so also updates the ancestors' aggregates."""

from component_service.commands.builder import TransactionBuilder
from component_service.commands.change import Change
from component_service.commands.holds import scrap_component
from component_service.commands.read_set import ReadSet
from component_service.domain.holds import make_scrap_hold_id
from component_service.domain.ledger_entries import ChildrenEntry, EndedLinkEntry, HoldState, IdList, LinkEnd, LinkStart
from component_service.domain.ledger_keys import make_hold_key, make_hold_list_key
from component_service.domain.scans import LinkRevision, Scan


class EndLinkInParentLedger(Change, frozen=True):
    parent_id: str
    end: LinkEnd

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.parent_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        builder.get_or_add_sequenced_entry(self.parent_id, ChildrenEntry).detached.append(self.end)


class EndLinkInChildLedger(Change, frozen=True):
    parent_id: str
    attach_entry_number: int
    since: int
    end: LinkEnd

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.end.id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        builder.get_or_add_sequenced_entry(
            self.end.id,
            EndedLinkEntry,
            parent_id=self.parent_id,
            attach_entry_number=self.attach_entry_number,
            since=self.since,
            end=self.end,
        )


class RecreateLink(Change, frozen=True):
    """Adds the active link to the parent's ledger, with the same `since`. `linked_at` becomes that entry's clock."""

    id: str
    linked_at: int

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        component = builder.get_component(self.id)
        if component.parent_id is not None and component.linked_at == self.linked_at:
            start = LinkStart(self.id, component.type, component.slot, component.since)
            builder.get_or_add_sequenced_entry(component.parent_id, ChildrenEntry).attached.append(start)
            entry_number = builder.get_component(component.parent_id).children_entry_count
            builder.update_component(self.id, linked_at=builder.clock, attach_entry_number=entry_number)
            if component.descendant_counts:
                builder.reindex_ids.add(self.id)


class RewriteTimeline(Change, frozen=True):
    """Appends corrected links and scans, if the component still has `expected_entry_count` EndedLinkEntry items."""

    id: str
    expected_entry_count: int
    own_links: list[LinkRevision]
    parent_links: list[LinkRevision]
    scans: list[Scan]
    detached_at: int

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.update([self.id], [link.parent_id for link in self.parent_links])

    def apply_to(self, builder: TransactionBuilder) -> None:
        if builder.get_component(self.id).ended_link_entry_count == self.expected_entry_count:
            builder.get_or_add_sequenced_entry(self.id, EndedLinkEntry, scans=self.scans, links=self.own_links)
            builder.update_component(self.id, detached_at=self.detached_at)
            for link in self.parent_links:
                builder.get_or_add_sequenced_entry(link.parent_id, ChildrenEntry).links.append(link)


class SetTypeInParentLedger(Change, frozen=True):
    id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        component = builder.get_component(self.id)
        if component.parent_id is not None:
            entry = builder.get_or_add_sequenced_entry(component.parent_id, ChildrenEntry)
            entry.type_changes[self.id] = component.type


class SetAggregates(Change, frozen=True):
    """Sets `aggregates` if the component's clock is still `expected_clock`."""

    id: str
    expected_clock: int
    max_clock_id: str
    """The component or child with the highest clock. Reading it makes the new clock higher than all of theirs."""
    aggregates: dict[str, object]

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids |= {self.id, self.max_clock_id}

    def apply_to(self, builder: TransactionBuilder) -> None:
        if builder.get_component(self.id).clock == self.expected_clock:
            builder.update_component(self.id, **self.aggregates)


class AddToHoldList(Change, frozen=True):
    """Adds a component to a hold's lists. A release removes the hold only from listed components."""

    id: str
    hold_id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.hold_ids.add(self.hold_id)

    def apply_to(self, builder: TransactionBuilder) -> None:
        if hold := builder.get_state_record(make_hold_key(self.hold_id), HoldState):
            hold.list_count += 1
            builder.entries[make_hold_list_key(self.hold_id, hold.list_count)] = IdList(builder.context, [self.id])
            builder.put_state_record(make_hold_key(self.hold_id), hold)


class ScrapComponent(Change, frozen=True):
    id: str

    def declare_reads(self, read_set: ReadSet) -> None:
        read_set.component_ids.add(self.id)
        read_set.hold_ids.add(make_scrap_hold_id(self.id))

    def apply_to(self, builder: TransactionBuilder) -> None:
        scrap_component(builder, self.id)
