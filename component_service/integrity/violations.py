"""The result type of the integrity rules."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from common.store import Delete, Put, Update
from component_service.commands.change import Change
from component_service.domain.ledger_entries import WriteContext

REPAIR_REASON = "repaired by a check"
REPAIR_CONTEXT = WriteContext("", reason=REPAIR_REASON)
"""The context of the placeholder entries that a repair writes directly to the store."""


class RepairStage(IntEnum):
    """The order of repairs. The first two establish the invariants of TransactionWriter, which most later ones use."""

    TREE = 0
    COUNTS = 1
    LINKS = 2
    AGGREGATES = 3
    HOLDS = 4
    PATHS = 5


class Violation(NamedTuple):
    stage: RepairStage
    message: str
    repair: Change | Sequence[Put | Update | Delete]
    """A change for TransactionWriter, or operations to write directly to the store, in order."""
