"""Recall with the `hold_id` of a hold that is still being applied."""

import pytest

from common import retry
from common.errors import Unavailable
from component_service.domain.holds import make_hold_id
from tracegrid.components.v1.components_pb2 import RecallRequest


async def test_recall_of_pending_hold_fails(store, server_a, monkeypatch):
    await server_a.create_components("V", "V/C")
    await server_a.record_lot("ore", "C")
    store.pause_request("transact_write", after=True).release(Unavailable("the server crashed"))
    with pytest.raises(Unavailable):
        await server_a.place_hold(lot_id="ore", request_id="hold-1")
    monkeypatch.setattr(retry, "DEFAULT_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(Unavailable, match="still being applied"):
        await anext(server_a.servicer.recall(RecallRequest(hold_id=make_hold_id("hold-1"))))
