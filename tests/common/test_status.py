"""The reason and ids of an error, as a client receives them."""

import grpc
import pytest
from grpc_status import rpc_status

from common.errors import FailedPrecondition, NotFound
from tests.common.test_unary_stream import call_stream
from tracegrid import get_error_details


async def receive_error(error):
    async with call_stream([], error) as call:
        with pytest.raises(grpc.RpcError) as raised:
            await call.read()
    return raised.value


async def test_reason_and_ids():
    error = await receive_error(FailedPrecondition("occupied", reason="SLOT_OCCUPIED", ids=["a,\x1d", "é"]))
    assert get_error_details(error) == ("SLOT_OCCUPIED", ["a,\x1d", "é"], 2)
    assert rpc_status.from_call(error).message == "occupied"


async def test_default_reason_is_status_name():
    assert get_error_details(await receive_error(NotFound("missing"))) == ("NOT_FOUND", [], 0)


async def test_unexpected_exception_is_not_disclosed():
    error = await receive_error(KeyError("secret"))
    assert get_error_details(error).reason == "INTERNAL"
    assert "secret" not in str(rpc_status.from_call(error))


@pytest.mark.parametrize("character", ["a", "%", "é", "電", "🔋", "\x1d"])
async def test_large_error_is_within_metadata_limit(character):
    ids = [f"{index:0256}" for index in range(1000)]
    error = await receive_error(NotFound(character * 100_000, reason="COMPONENT_NOT_FOUND", ids=ids))
    details = get_error_details(error)
    assert error.code() == grpc.StatusCode.NOT_FOUND
    assert error.details().lstrip(character) == "..."
    assert len(details.ids) >= 4
    assert details == ("COMPONENT_NOT_FOUND", ids[: len(details.ids)], 1000)
