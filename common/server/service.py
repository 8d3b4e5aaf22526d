"""The interface between a service and the server."""

from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from google.protobuf.descriptor import ServiceDescriptor

from common.store import Store
from common.store.schema import Schema

type ServicerFactory = Callable[[Store, int], AbstractAsyncContextManager[object]]


@dataclass(frozen=True)
class Service:
    """`open_servicer(store, cache_bytes)` yields the servicer, and runs its background tasks until the context exits.

    The servicer has a snake_case method for each RPC. It takes the request, or an async iterator of them, and returns
    the response, or is an async generator of them. A response is a message, or its serialized bytes.
    """

    descriptor: ServiceDescriptor
    schema: Schema
    open_servicer: ServicerFactory
    bulk_rpc_names: Collection[str] = ()
    """The RPCs that use the bulk retry policy."""
    open_embedded_servicer: ServicerFactory | None = None
    """Replaces `open_servicer` in the server of one command, which exits before its background tasks could finish."""
