"""Adapts the size of a write's transactions to contention with other servers."""

from common.store.limits import MAX_TRANSACTION_ITEMS
from component_service.commands.planner import MAX_CHANGES_PER_TRANSACTION, WriteRequest

MAX_VALIDATION_ATTEMPTS = 2
"""The number of attempts that validate the entire request. After that, each step validates only itself."""


class StepSizer:
    """Selects how many changes the next transaction attempt reads.

    The longer an attempt takes, the more likely another server changes one of its trees. A conflict therefore halves
    the step, and a commit doubles it. A request of at most MAX_TRANSACTION_ITEMS is never split, as it is atomic.
    """

    def __init__(self, change_count: int, request: WriteRequest) -> None:
        self._max_size = min(request.max_item_count, MAX_CHANGES_PER_TRANSACTION)
        self.validate_all = not request.is_hold_task
        self.size = self._max_size if request.is_hold_task else change_count
        self._validation_count = 0

    def record_conflict(self, planned_count: int, item_count: int) -> None:
        if self.validate_all:
            self._validation_count += 1
            is_atomic = planned_count == self.size and item_count <= MAX_TRANSACTION_ITEMS
            if is_atomic or self._validation_count < MAX_VALIDATION_ATTEMPTS:
                return
        self.validate_all, self.size = False, max(1, planned_count // 2)

    def record_commit(self) -> None:
        self.validate_all, self.size = False, min(2 * self.size, self._max_size)
