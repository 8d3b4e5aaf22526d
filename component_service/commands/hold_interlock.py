"""The rule that a hold rejects a link of a held component, or of an assembly that contains one."""

from collections.abc import Iterator, Mapping

from common.errors import FailedPrecondition
from component_service.commands.builder import TransactionBuilder
from component_service.domain.checksums import compute_child_checksum
from component_service.domain.holds import SCRAP_HOLD_PREFIX
from component_service.domain.ledger_entries import HoldState
from component_service.domain.records import ComponentRecord
from component_service.domain.timestamps import AS_OF_LATEST, MAX_TIME, format_time
from component_service.storage.consistency import InconsistentReadError


def validate_not_held(builder: TransactionBuilder, id: str, occurred_at: int | None) -> None:
    """Reject a link that is dated at or after a hold in the subtree of `id`. Any open hold rejects one with no time."""
    component, pending_by_component = builder.get_component(id), builder.state.pending_holds.get(id, {})
    if builder.context.override_hold or not (component.subtree_hold_count or pending_by_component):
        return
    pending_holds = {hold_id: hold for holds in pending_by_component.values() for hold_id, hold in holds.items()}
    hold_ids = _find_blocking_hold_ids(builder, component, pending_holds, occurred_at)
    if not hold_ids:
        return
    time_text = "" if occurred_at is None else f" at {format_time(occurred_at)}"
    own_ids = [
        hold_id for hold_id in hold_ids if hold_id in component.holds or hold_id in pending_by_component.get(id, ())
    ]
    cause = "is held" if own_ids else "contains a held component"
    is_scrapped = any(hold_id.startswith(SCRAP_HOLD_PREFIX) for hold_id in own_ids)
    raise FailedPrecondition(
        f"{id!r} {cause}, so it cannot be attached{time_text}: call CheckShipment for the reason, "
        "or set override_hold to record the link",
        reason="COMPONENT_SCRAPPED" if is_scrapped else "COMPONENT_HELD",
        ids=[id, *hold_ids],
    )


def _find_blocking_hold_ids(
    builder: TransactionBuilder, root: ComponentRecord, pending_holds: Mapping[str, HoldState], occurred_at: int | None
) -> list[str]:
    """Return those of the first tree level that has any. A released hold that is still in `holds` blocks nothing."""
    time = MAX_TIME if occurred_at is None else occurred_at
    hold_ids = {hold_id for hold_id, hold in pending_holds.items() if hold.placed_at <= time}
    for stored_ids in _iter_hold_ids_by_level(builder, root, time):
        for hold_id, hold in builder.get_hold_states(stored_ids - pending_holds.keys()).items():
            # A hold whose state record a restore lost has no time, and rejects every link.
            if hold is None or (hold.release_context is None and hold.placed_at <= time):
                hold_ids.add(hold_id)
        if hold_ids:
            break
    return sorted(hold_ids)


def _iter_hold_ids_by_level(builder: TransactionBuilder, root: ComponentRecord, time: int) -> Iterator[set[str]]:
    """Yield the holds on each level of the current subtree, without the components that entered it after `time`."""
    level = [root]
    while level:
        yield {hold_id for component in level for hold_id in component.holds}
        parents = [component for component in level if component.subtree_hold_count > len(component.holds)]
        histories = builder.get_child_histories([parent.id for parent in parents])
        child_ids = [[link.id for link in history.get_links_at(AS_OF_LATEST)] for history in histories]
        builder.require_components([id for ids in child_ids for id in ids])
        level = []
        for parent, ids in zip(parents, child_ids, strict=True):
            children = [builder.get_stored_component(id) for id in ids]
            # The transaction has no condition on a descendant, so a stale record could hide a hold.
            if compute_child_checksum(children) != builder.get_stored_component(parent.id).child_checksum:
                raise InconsistentReadError(f"component {parent.id!r}")
            level += [child for child in children if child.subtree_hold_count and child.since <= time]
