"""Base classes that run one implementation of a client method either synchronously or asynchronously.

The implementation is a generator. It yields each `Rpc`, receives the response (a list of messages, for a streaming
RPC), and returns the method's result. The error of a failed RPC is raised at the `yield`.
"""

from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial, update_wrapper
from typing import Any, ClassVar, NamedTuple, Self, overload

import grpc

from tracegrid.client.endpoint import Endpoint


class Rpc(NamedTuple):
    name: str
    request: Any


type RpcGenerator[T] = Generator[Rpc, Any, T]
type Strings = str | Iterable[str]


def to_string_list(strings: Strings) -> list[str]:
    """Convert `strings` to a list. A single `str` is one element, not a sequence of characters."""
    return [strings] if isinstance(strings, str) else list(strings)


class BaseClient:
    """Owns the channel. To read a stream incrementally, call a method of the generated `stub` with `**options`."""

    stub_class: ClassVar[Callable[[Any], Any]]
    default_address: ClassVar[str]
    _grpc_module: ClassVar[Any]

    def __init__(self, endpoint: Endpoint | str | None = None) -> None:
        if not isinstance(endpoint, Endpoint):
            endpoint = Endpoint(endpoint or self.default_address)
        self.channel = endpoint.open(self._grpc_module)
        self.stub = type(self).stub_class(self.channel)
        self.options = {"metadata": endpoint.metadata(), "timeout": endpoint.timeout}

    def _start_rpc(self, rpc: Rpc) -> tuple[Any, bool]:
        """Call the stub. Return its result, and whether that result is a stream of messages."""
        method = getattr(self.stub, rpc.name)
        streaming_types = self._grpc_module.UnaryStreamMultiCallable, self._grpc_module.StreamStreamMultiCallable
        return method(rpc.request, **self.options), isinstance(method, streaming_types)


class SyncClient(BaseClient):
    _grpc_module: ClassVar[Any] = grpc

    def run[T](self, generator: RpcGenerator[T]) -> T:
        """Execute each RPC that `generator` yields, and return the generator's result."""
        resume: Callable[[], Rpc] = generator.__next__
        while True:
            try:
                rpc = resume()
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                call, is_streaming = self._start_rpc(rpc)
                resume = partial(generator.send, list(call) if is_streaming else call)
            except grpc.RpcError as error:
                resume = partial(generator.throw, error)

    def close(self) -> None:
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    _grpc_module: ClassVar[Any] = grpc.aio

    async def run[T](self, generator: RpcGenerator[T]) -> T:
        """Execute each RPC that `generator` yields, and return the generator's result."""
        resume: Callable[[], Rpc] = generator.__next__
        while True:
            try:
                rpc = resume()
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                call, is_streaming = self._start_rpc(rpc)
                resume = partial(generator.send, [message async for message in call] if is_streaming else await call)
            except grpc.RpcError as error:
                resume = partial(generator.throw, error)

    async def close(self) -> None:
        await self.channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class RpcMethod[**P, T]:
    """Descriptor that exposes a generator function as a method: blocking on SyncClient, a coroutine on AsyncClient."""

    def __init__(self, generator_function: Callable[P, RpcGenerator[T]]) -> None:
        self._generator_function = generator_function
        self.__doc__ = generator_function.__doc__

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: SyncClient, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: AsyncClient, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, client: SyncClient | AsyncClient | None, owner: type) -> Any:
        if client is None:
            return self
        return update_wrapper(partial(self._run_on_client, client), self._generator_function)

    def _run_on_client(self, client: SyncClient | AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return client.run(self._generator_function(*args, **kwargs))
