"""Calls ImportComponents, for its tests."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from component_service import servicer
from tests.support.servers import serve_in_process
from tracegrid import AsyncComponentClient, Endpoint
from tracegrid.components.v1.components_pb2 import ImportComponentsRequest


class ImportCounts(NamedTuple):
    created: int
    skipped: int
    differing: int


class ImportProblem(NamedTuple):
    id: str
    row_numbers: list[int]
    message: str


@dataclass
class ImportResult:
    code: grpc.StatusCode
    counts: ImportCounts | None
    problems: list[ImportProblem]
    updated_count: int


@contextlib.asynccontextmanager
async def open_client(store):
    """Start a server on `store`, and yield a client of it that does not retry."""
    async with (
        serve_in_process(servicer.SERVICE, store) as address,
        AsyncComponentClient(Endpoint(address, retry=False)) as client,
    ):
        yield client


async def run_import(client, rows, **options):
    """Send `rows` in two messages, and return the status code, the last counts and all problems."""
    requests = [ImportComponentsRequest(rows=rows[:2], **options), ImportComponentsRequest(rows=rows[2:])]
    call, counts, problems, updated_count = client.stub.ImportComponents(requests, **client.options), None, [], 0
    with contextlib.suppress(grpc.RpcError):
        async for response in call:
            counts = ImportCounts(response.created, response.skipped, response.differing)
            updated_count = response.updated
            problems += [
                ImportProblem(problem.id, list(problem.rows), problem.message) for problem in response.problems
            ]
    return ImportResult(await call.code(), counts, problems, updated_count)
