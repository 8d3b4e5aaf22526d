"""The entry point of a server process: one worker, or several on one port, until SIGTERM or SIGINT."""

import asyncio
import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
from collections.abc import Callable, Generator
from contextlib import AsyncExitStack, contextmanager

import prometheus_client
import structlog
import uvloop
from prometheus_client.multiprocess import MultiProcessCollector

from common.errors import InvalidArgument, TracegridError
from common.logs import configure_logs
from common.server.lifecycle import check_port_available, run_server
from common.server.service import Service
from common.server.settings import ServerSettings, split_address

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
GC_THRESHOLD = 10_000  # at the default of 2,000, most batches of rows are traversed before they are freed

log = structlog.get_logger()


def serve_until_signal(load_service: Callable[[], Service], settings: ServerSettings) -> None:
    """Serve until SIGTERM or SIGINT. `load_service` must be picklable, because each worker process calls it."""
    configure_logs(settings.log_level)
    if settings.workers == 1:
        _expose_metrics(settings, prometheus_client.REGISTRY)
        uvloop.run(_serve_until_stopped(load_service(), settings))
    else:
        _supervise_workers(load_service, settings)


def create_stop_event() -> asyncio.Event:
    """Return an event that SIGTERM or SIGINT sets."""
    stop_event = asyncio.Event()
    for signal_number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    return stop_event


async def _serve_until_stopped(service: Service, settings: ServerSettings) -> None:
    stop_event = create_stop_event()
    if supervisor := multiprocessing.parent_process():  # a worker must exit if its supervisor is killed
        loop = asyncio.get_running_loop()

        def on_supervisor_exit() -> None:
            loop.remove_reader(supervisor.sentinel)
            stop_event.set()

        loop.add_reader(supervisor.sentinel, on_supervisor_exit)
    async with AsyncExitStack() as stack:
        # Start-up can be slow, because a service first resumes the tasks that a crash interrupted.
        start_task = asyncio.create_task(stack.enter_async_context(run_server(service, settings)))
        stop_task = asyncio.create_task(stop_event.wait())
        stop_task.add_done_callback(lambda _: start_task.cancel())
        await asyncio.wait([start_task])
        if start_task.cancelled():
            return
        log.info("serving", service=service.schema.service, address=start_task.result(), store=settings.store)
        gc.freeze()  # objects created during start-up are never freed, so exclude them from collection
        gc.set_threshold(GC_THRESHOLD)
        await stop_task
        log.info("draining")
    log.info("stopped")


def _supervise_workers(load_service: Callable[[], Service], settings: ServerSettings) -> None:
    """Run the worker processes. If one exits, stop all, so that the process manager restarts the entire server."""
    if split_address(settings.listen)[1] == 0:
        raise InvalidArgument("workers share one port, so --listen must specify a nonzero port")
    for address in filter(None, (settings.listen, settings.health_listen)):
        check_port_available(address)
    context = multiprocessing.get_context("spawn")  # gRPC is not fork-safe
    error_queue = context.SimpleQueue()
    workers = [
        context.Process(target=_run_worker, args=(load_service, settings, error_queue)) for _ in range(settings.workers)
    ]

    def stop_workers(*_: object) -> None:
        for worker in workers:
            worker.terminate()

    with _aggregate_worker_metrics(settings):
        for worker in workers:
            worker.start()
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, stop_workers)
        multiprocessing.connection.wait([worker.sentinel for worker in workers])
        stop_workers()
        for worker in workers:
            worker.join()
    if not error_queue.empty():
        raise TracegridError(error_queue.get())
    if crashed_workers := [worker for worker in workers if worker.exitcode not in (0, -signal.SIGTERM)]:
        raise TracegridError(f"a worker exited with code {crashed_workers[0].exitcode}, so the server has stopped")


def _run_worker(
    load_service: Callable[[], Service], settings: ServerSettings, error_queue: multiprocessing.SimpleQueue[str]
) -> None:
    configure_logs(settings.log_level)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # during start-up, the supervisor forwards Ctrl-C as SIGTERM
    try:
        uvloop.run(_serve_until_stopped(load_service(), settings))
    except TracegridError as error:
        error_queue.put(str(error))


@contextmanager
def _aggregate_worker_metrics(settings: ServerSettings) -> Generator[None]:
    """Set up prometheus_client's multiprocess mode: workers write to files, and the supervisor serves the totals."""
    with tempfile.TemporaryDirectory(prefix="tracegrid-metrics-") as directory:
        if settings.metrics_listen:
            registry = prometheus_client.CollectorRegistry()
            MultiProcessCollector(registry, directory)  # type: ignore[no-untyped-call]
            _expose_metrics(settings, registry)
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = directory
        yield


def _expose_metrics(settings: ServerSettings, registry: prometheus_client.CollectorRegistry) -> None:
    if settings.metrics_listen:
        check_port_available(settings.metrics_listen)
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        host, port = split_address(settings.metrics_listen)
        prometheus_client.start_http_server(port, host, registry)
