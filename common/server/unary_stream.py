"""Serves a server-streaming RPC through gRPC's unary handler.

gRPC sends a unary handler's headers, response and status in one operation, where a one-message stream takes three. That
saves about 20% of the server's CPU time for a cached GetSubtree. Callers receive an ordinary stream.

This relies on undocumented behaviour: `context.write` works in a unary handler. pyproject.toml therefore bounds grpcio
at the minor release that tests/common/test_unary_stream.py has passed on.
"""

from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
from google.protobuf.message import Message

from common.errors import TracegridError

create_method_handler = grpc.unary_unary_rpc_method_handler


async def send_all_but_last(
    responses: AsyncIterator[Message | bytes],
    serialize: Callable[[Message | bytes], bytes],
    send: Callable[[bytes], Awaitable[None]],
) -> bytes:
    """Call `send` for every response but the last, and return the last, which the handler must return to gRPC.

    If `responses` raises a TracegridError, all earlier responses are sent first. A unary handler cannot return zero
    messages, so an empty `responses` becomes one empty message.
    """
    buffered_message = None
    try:
        async for response in responses:
            previous_message, buffered_message = buffered_message, None
            if previous_message is not None:
                await send(previous_message)
            buffered_message = serialize(response)
    except TracegridError:
        if buffered_message is not None:
            await send(buffered_message)
        raise
    return buffered_message or b""
