"""Helpers that force an interleaving: predicates that select a request to pause, or commit items to keep invisible."""

from common.errors import Unavailable
from component_service.domain.records import COMPONENTS


async def commit_partially(store, start_task, write, invisible):
    """Commit `write`, and make visible all items except those matching `invisible`. Return the pending commit."""
    commit = store.pause_commit()
    await start_task(write)
    commit.make_visible(lambda table, key: not invisible(table, key))
    assert commit.invisible_items
    return commit


def inject_crash(store, action, predicate=lambda *arguments: True, *, after=False):
    """Make the next matching store request raise Unavailable, before it is sent or `after` it has succeeded."""
    store.pause_request(action, predicate, after=after).release(Unavailable("injected server crash"))


def is_component(id):
    return lambda table, key: (table, key) == (COMPONENTS.name, (id,))


def is_ledger_entry(subject):
    return lambda table, key: table != COMPONENTS.name and key[0] == subject


def reads_component(id):
    return lambda table, keys: table is COMPONENTS and (id,) in keys


def writes_component(id):
    return lambda operations: any(operation.table is COMPONENTS and operation.key == (id,) for operation in operations)
