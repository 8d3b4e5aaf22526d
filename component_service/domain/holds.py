"""Hold ids, and the rule for whether a hold applies to a component."""

import hashlib
from collections.abc import Callable, Container, Iterable

from component_service.domain.ledger_entries import HoldOverride, HoldState, LotState, PendingHolds, PendingRequest

SCRAP_HOLD_PREFIX = "scrap-"


def make_hold_id(request_id: str) -> str:
    return f"hold-{_hash_id(request_id)}"


def make_scrap_hold_id(component_id: str) -> str:
    return f"{SCRAP_HOLD_PREFIX}{_hash_id(component_id)}"


def hold_applies(hold: HoldState, lot_closure: Container[str], override: HoldOverride | None = None) -> bool:
    """Return whether `hold` applies to a component whose lots have the closure `lot_closure`.

    An open hold on a lot applies if the closure contains that lot. An open hold without `lot_id` applies to every
    component in its lists, and the caller must select only those. A released hold applies to none. The component's
    `override` takes precedence over the lot and the lists.
    """
    if hold.release_context is not None:
        return False
    return override.applies if override else not hold.lot_id or hold.lot_id in lot_closure


def compute_lot_closure(lot_ids: Iterable[str], get_lot: Callable[[str], LotState | None]) -> dict[str, LotState]:
    """Return the states of `lot_ids` and of their transitive source lots. A missing lot has the default state."""
    closure: dict[str, LotState] = {}
    while frontier := set(lot_ids) - closure.keys():
        closure |= {lot_id: get_lot(lot_id) or LotState() for lot_id in frontier}
        lot_ids = [source_id for lot_id in frontier for source_id in closure[lot_id].source_ids]
    return closure


def add_pending_request(
    pending: PendingHolds, receipt_id: str, clock: int, hold_ids: Iterable[str], selection_id: str = ""
) -> None:
    """Record that the request's task with the clock `clock` will add `hold_ids` to components."""
    request = pending.requests.setdefault(receipt_id, PendingRequest(clock))
    request.clock, request.selection_id = max(request.clock, clock), selection_id or request.selection_id
    request.hold_ids.update(hold_ids)


def _hash_id(id: str) -> str:
    return hashlib.sha256(id.encode()).hexdigest()[:24]
