"""Random concurrent calls to two servers with fault injection. Every response is verified against the model.

The model applies the writes in the store's commit order, and must accept every committed write.
"""

import asyncio
import itertools
import os
import random
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from common.errors import TracegridError, Unavailable
from common.store import Put, Update
from component_service.domain.holds import make_hold_id
from component_service.domain.ledger_keys import make_lot_key
from tests.component_service.concurrency.cluster import (
    BASE_TIME,
    HOUR_MICROSECONDS,
    DirectServer,
    run_pending_tasks,
    to_timestamp,
)
from tests.component_service.concurrency.link_model import MAX_TIME
from tests.component_service.concurrency.model import RECONCILE_HOLDS, ModelState
from tests.component_service.concurrency.observations import Observation, generate_query, normalize_hold_id
from tests.component_service.concurrency.write_generators import WRITE_GENERATORS
from tests.support.faulty_store import FaultRates, FaultyStore
from tests.support.memory_store import MemoryStore

DEFAULT_FAULT_RATES = FaultRates(
    delays=0.3,
    index_lag=0.7,
    slow_commits=0.5,
    stalled_commits=0.15,
    conflicts=0.02,
    throttling=0.005,
    lost_responses=0.1,
    short_pages=0.2,
)
LOT_IDS = ["ore", "salt", "foil", "paste"]
TICK_MICROSECONDS = 1000
PENDING_COMMIT_WINDOW = 40  # Only this many of the latest commits can count as pending.
MAX_SKIPPED_COMMITS = 3
LOGGED_COMMIT_COUNT = 25


def get_seeds(default_count):
    """Return the seeds in RACE_SEEDS (START:STOP), or the first `default_count` if it is unset."""
    return range(*map(int, os.environ.get("RACE_SEEDS", f"0:{default_count}").split(":")))


class ConsistencyViolation(AssertionError):
    pass


class CommitRecord(NamedTuple):
    request_id: str
    rpc_name: str
    clock: int
    fields: dict
    items: list
    pending_indexes: list
    """The indexes of the earlier commits that were pending when this one was applied."""


class LogPosition(NamedTuple):
    """A point in the commit log. A commit is pending while it is neither acknowledged nor fully visible."""

    commit_count: int
    pending_indexes: list


class Simulation:
    def __init__(self, seed, fault_rates=DEFAULT_FAULT_RATES):
        random.seed(seed)  # The reindexer shuffles with the global generator.
        self.random = random.Random(seed)
        self.store = FaultyStore(MemoryStore(), fault_rates, seed)
        self.store.inner.on_commit = self._record_commit
        self.transactions = []
        self.commits = []
        self.states = [ModelState()]  # states[index] is the state before commits[index].
        self.requests = {}
        self.commit_counts_at_send = {}
        self.acknowledged_request_ids = set()
        self.checked_count = 0
        self.ids = [f"p{index}" for index in range(self.random.choice([5, 7, 10]))]
        self.lot_ids = LOT_IDS
        self.write_weights = [self.random.choice([0.2, 1, 3]) for _ in WRITE_GENERATORS]
        ticks = itertools.count(BASE_TIME + HOUR_MICROSECONDS, TICK_MICROSECONDS)
        self.servers = [DirectServer(self.store), DirectServer(self.store)]
        clock_skews = 0, self.random.choice([-300, -5, 5, 300]) * TICK_MICROSECONDS
        for server, skew in zip(self.servers, clock_skews, strict=True):
            server.clock = lambda skew=skew: next(ticks) + skew

    async def run(self, writes_per_writer=30, writer_count=3, reader_count=3, background_coroutines=()):
        """Run until all writers have finished, then complete every hold task and reindex task."""
        components = [{"id": id, "type": "generic", "parent_id": "", "slot": ""} for id in self.ids[:4]]
        await self._send_write("CreateComponents", {"components": components})
        try:
            async with asyncio.TaskGroup() as group:
                background_tasks = [group.create_task(self._run_maintenance(server)) for server in self.servers]
                background_tasks += [group.create_task(self._run_reader()) for _ in range(reader_count)]
                background_tasks += [group.create_task(coroutine) for coroutine in background_coroutines]
                writer_tasks = [group.create_task(self._run_writer(writes_per_writer)) for _ in range(writer_count)]
                await asyncio.wait(writer_tasks)
                for task in background_tasks:
                    task.cancel()
        except ExceptionGroup as error_group:
            raise error_group.exceptions[0] from None
        await self._drain_pending_work()

    def generate_write(self, state):
        (generator,) = self.random.choices(WRITE_GENERATORS, self.write_weights)
        return generator(self, state)

    def sample_id(self):
        return self.random.choice(self.ids)

    def sample_time(self):
        """Return a time at or near the start or end of a recent link, where results and errors change."""
        times = [time for link in self.states[-1].links[-8:] for time in (link.since, link.until) if time != MAX_TIME]
        offsets = [-50 * TICK_MICROSECONDS, -1, 0, 0, 1, 9 * TICK_MICROSECONDS]
        return self.random.choice(times or [BASE_TIME]) + self.random.choice(offsets)

    def sample_bool(self, probability):
        return self.random.random() < probability

    def format_commit_log(self):
        recent_commits = list(enumerate(self.commits))[-LOGGED_COMMIT_COUNT:]
        return "".join(f"\n{index} {commit[:4]}" for index, commit in recent_commits)

    async def _drain_pending_work(self):
        self.store.fault_rates = FaultRates()
        await self.store.drain_commits()
        await self.servers[0].resume_hold_tasks()
        await self.servers[0].run_reindex_tasks()

    async def _run_writer(self, write_count):
        for _ in range(write_count):
            await self._send_write(*self.generate_write(self.states[-1]))
            if self.sample_bool(0.5):  # Exercise read-your-writes consistency.
                await self._verify_random_read()

    async def _run_reader(self):
        while True:
            await self._verify_random_read()
            await run_pending_tasks(self.random.randrange(40))

    async def _run_maintenance(self, server):
        while True:
            await run_pending_tasks(self.random.randrange(1500))
            with suppress(Unavailable):
                await self.random.choice([server.run_reindex_tasks, server.resume_hold_tasks])()

    def _record_commit(self, operations):
        """Log a committed transaction and, if it has a receipt, apply it to the model."""
        self.transactions.append(operations)
        receipts = [operation.record for operation in operations if operation.key[0].startswith("request#")]
        if not receipts:
            return
        request_id, clock = receipts[0].subject.removeprefix("request#"), receipts[0].clock
        items = [(operation.table.name, operation.key) for operation in operations]
        if request_id in self.requests:
            committed_ids = [commit.request_id for commit in self.commits]
            assert request_id not in committed_ids, f"request_id {request_id!r} committed twice"
            rpc_name, fields = self.requests[request_id]
            if rpc_name == "RecordLot" and ("ledger", make_lot_key(fields["lot_id"])) not in items:
                fields = self._drop_duplicate_sources(request_id, fields)
        else:
            hold_ids_by_component = {
                operation.key[0]: set(map(normalize_hold_id, operation.changes["holds"]))
                for operation in operations
                if isinstance(operation, Update) and "holds" in operation.changes
            }
            rpc_name, fields = RECONCILE_HOLDS, {"hold_ids_by_component": hold_ids_by_component}
        fields = fields | {"wall_time": _get_wall_time(operations, clock)}
        pending_indexes = self._get_log_position().pending_indexes
        self.commits.append(CommitRecord(request_id, rpc_name, clock, fields, items, pending_indexes))
        try:
            self.states.append(self.states[-1].apply_write(rpc_name, clock, **fields))
        except TracegridError as error:
            raise ConsistencyViolation(
                f"{rpc_name} {fields} was committed, but the model rejects it{self.format_commit_log()}"
            ) from error

    def _drop_duplicate_sources(self, request_id, fields):
        """Return `fields` without `made_from`, whose source links must have existed at some point during the call.

        Duplicate sources do not write the lot's state record, so they are ordered before any concurrent void.
        """
        source_links = {(fields["lot_id"], source_id) for source_id in fields["made_from"]}
        states_during_call = self.states[self.commit_counts_at_send[request_id] :]
        assert any(source_links <= state.source_links for state in states_during_call), self.format_commit_log()
        return fields | {"made_from": []}

    def _get_log_position(self):
        recent_indexes = range(max(0, len(self.commits) - PENDING_COMMIT_WINDOW), len(self.commits))
        pending_item_lists = self.store.get_pending_commits()
        pending_indexes = [
            index
            for index in recent_indexes
            if self.commits[index].items in pending_item_lists
            and self.commits[index].request_id not in self.acknowledged_request_ids
        ]
        return LogPosition(len(self.commits), pending_indexes)

    def _iter_allowed_states(self, call_start, subtree_root_id=None):
        """Yield the states that a call may observe. It may miss only writes not acknowledged at `call_start`."""
        yield from self.states[call_start.commit_count :]
        skippable_indexes = [*call_start.pending_indexes, *range(call_start.commit_count, len(self.commits))]
        yield from self._iter_states_skipping(skippable_indexes, call_start.commit_count)
        # An accepted anomaly: while a detach is pending, reads of a former ancestor may return the state before it.
        for index in call_start.pending_indexes:
            commit, previous_state = self.commits[index], self.states[index]
            if commit.rpc_name in ("Remove", "Replace"):
                detached_id = commit.fields.get("id") or commit.fields["old_id"]
                if subtree_root_id in previous_state.get_path(detached_id)[:-1]:
                    yield previous_state

    def _iter_states_skipping(self, skippable_indexes, min_commit_count):
        """Replay the log without each small subset of `skippable_indexes`, and yield states from `min_commit_count`."""
        for skip_count in range(1, MAX_SKIPPED_COMMITS + 1):
            for skipped_indexes in itertools.combinations(skippable_indexes, skip_count):
                first_index = skipped_indexes[0]
                state = self.states[first_index]
                for index, commit in enumerate(self.commits[first_index:], first_index):
                    if index not in skipped_indexes:
                        with suppress(TracegridError):
                            state = state.apply_write(commit.rpc_name, commit.clock, **commit.fields)
                    if index + 1 >= min_commit_count and index >= skipped_indexes[-1]:
                        yield state

    async def _verify_random_read(self):
        server, query = self.random.choice(self.servers), generate_query(self)
        call_start = self._get_log_position()
        try:
            observations = await query.observe_server(server)
        except Unavailable:
            return
        except TracegridError as error:
            observations = [Observation(type(error), query.require_target)]
        for value, get_expected, subtree_root_id in observations:
            self.checked_count += 1
            allowed_states = self._iter_allowed_states(call_start, subtree_root_id)
            if not any(_get_result_or_error_type(get_expected, state) == value for state in allowed_states):
                expected = _get_result_or_error_type(get_expected, self.states[-1])
                raise ConsistencyViolation(
                    f"{query} at {call_start} returned\n{value}, but the latest model state gives\n{expected}"
                    f"{self.format_commit_log()}"
                )

    async def _send_write(self, rpc_name, fields):
        """Retry a write until it succeeds or is rejected.

        At random, a first attempt is cancelled (and then possibly never retried), or both servers get the request.
        """
        request_id = f"r{len(self.requests)}"
        occurred_at = self.random.choice([None, None, self.sample_time()])
        # A dated void of a source can miss a concurrent repeat, so the commit order does not determine its result.
        fields["occurred_at"] = None if fields.get("made_from") else occurred_at
        request_fields = fields | {"request_id": request_id, "occurred_at": to_timestamp(fields["occurred_at"])}
        model_fields = fields | ({"hold_id": make_hold_id(request_id)} if rpc_name == "PlaceHold" else {})
        self.requests[request_id] = rpc_name, model_fields
        self.commit_counts_at_send[request_id] = len(self.commits)
        servers = self.random.sample(self.servers, 2 if self.sample_bool(0.15) else 1)
        if self.sample_bool(0.1):
            cancelled_attempt = asyncio.create_task(servers[0].call_rpc(rpc_name, **request_fields))
            await run_pending_tasks(self.random.randrange(300))
            cancelled_attempt.cancel()
            with suppress(asyncio.CancelledError, TracegridError):
                await cancelled_attempt
            if self.sample_bool(0.5):
                return
        results = await asyncio.gather(*[self._retry_write(server, rpc_name, request_fields) for server in servers])
        responses = [response for response in results if response]
        if rpc_name == "PlaceHold":  # `released` is the current state of the hold, and so can differ
            responses = [(response.hold_id, response.receipt) for response in responses]
        assert responses[1:] in ([], responses[:1]), f"request_id {request_id!r} got two different responses"

    async def _retry_write(self, server, rpc_name, request_fields):
        """Return the verified response, or None after a verified rejection."""
        request_id = request_fields["request_id"]
        while True:
            call_start = self._get_log_position()
            try:
                response = await server.call_rpc(rpc_name, **request_fields)
            except Unavailable:
                continue
            except TracegridError as error:
                self._verify_rejection(request_id, call_start, error)
                return None
            self.acknowledged_request_ids.add(request_id)
            (index,) = [index for index, commit in enumerate(self.commits) if commit.request_id == request_id]
            assert response.receipt.recorded_at == to_timestamp(self.commits[index].clock)
            self._verify_holds_reconciled(index)
            return response

    def _verify_rejection(self, request_id, call_start, error):
        """Verify that the model raises the same type of error in at least one allowed state."""
        rpc_name, fields = self.requests[request_id]
        assert request_id not in [commit.request_id for commit in self.commits[: call_start.commit_count]], error

        def is_rejected(state):
            if error.reason == "COMPONENT_HELD" and _has_unapplied_hold(state, fields):
                return True
            # The server's wall time is unknown. It is before or after the last scan of the component.
            writes = [
                partial(ModelState.apply_write, rpc_name=rpc_name, clock=MAX_TIME, wall_time=time, **fields)
                for time in (1, MAX_TIME // 2)
            ]
            return any(_get_result_or_error_type(write, state) is type(error) for write in writes)

        for state in self._iter_allowed_states(call_start):
            is_own_commit = any(
                commit.request_id == request_id and commit.clock == state.clock for commit in self.commits
            )
            if not is_own_commit and is_rejected(state):
                return
        raise ConsistencyViolation(
            f"{rpc_name} {fields} at {call_start} was rejected with {error!r}{self.format_commit_log()}"
        )

    def _verify_holds_reconciled(self, index):
        """Verify that acknowledged commit `index` has added the holds it made applicable, or removed a released one.

        A hold is exempt if a later write changed whether it applies. A write that was pending at this commit counts as
        later, and reconciles its own holds.
        """
        commit, previous_state, latest_state = self.commits[index], self.states[index], self.states[-1]
        later_states = [*self.states[index + 1 :], *self._iter_states_skipping(commit.pending_indexes, index + 1)]
        should_apply = commit.rpc_name != "ReleaseHold"
        for id, hold_id in itertools.product(self.states[index + 1].components, self.states[index + 1].holds):
            is_unreconciled = (
                previous_state.hold_applies(id, hold_id) != should_apply
                and (hold_id in latest_state.components[id].holds) != should_apply
            )
            if is_unreconciled and all(state.hold_applies(id, hold_id) == should_apply for state in later_states):
                raise ConsistencyViolation(
                    f"commit {index} was acknowledged before hold {hold_id!r} was reconciled on component {id!r}"
                    f"{self.format_commit_log()}"
                )


def _get_wall_time(operations, clock):
    """Return the server's wall time, which a transaction without `occurred_at` stores as its event time."""
    for record in [operation.record for operation in operations if isinstance(operation, Put)]:
        if hasattr(record, "made_at"):
            return record.made_at
        if record.subject.startswith("part#"):
            return msgspec.msgpack.decode(record.body)["author"].get("occurred_at", clock)
        if record.subject.startswith("hold#") and record.key == "head":
            return msgspec.msgpack.decode(record.body)["placed_at"]
    return clock


def _has_unapplied_hold(state, fields):
    """Return whether a hold that can still be pending applies to a subtree that the request attaches."""
    root_ids = [fields["new_id"]] if "new_id" in fields else [child["id"] for child in fields["children"]]
    return any(
        state.hold_applies(id, hold_id) and hold.placed_at <= (fields["occurred_at"] or MAX_TIME)
        for root_id in root_ids
        for id in state.get_subtree_ids(root_id)
        for hold_id, hold in state.holds.items()
    )


def _get_result_or_error_type(function, state):
    try:
        return function(state)
    except TracegridError as error:
        return type(error)
