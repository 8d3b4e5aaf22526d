"""The phases of one import: stage, validate, and write."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from itertools import batched
from typing import NamedTuple

from common.concurrency import yield_to_other_calls
from common.errors import InvalidArgument
from common.server.auth import require_write_scope
from common.store import Store
from component_service.commands.components import CreateComponent
from component_service.commands.coordinator import WriteCoordinator
from component_service.domain import limits
from component_service.ingest.comparison import StoreComparer
from component_service.ingest.cross_row_validation import validate_staged_rows
from component_service.ingest.follow_up_writer import FollowUpWriter, compute_start_request_id, read_start_clock
from component_service.ingest.row_validation import ParsedRow, parse_row
from component_service.ingest.staging import (
    ROWS_PER_PAGE,
    ProblemKind,
    StagingDatabase,
    open_staging_database,
)
from component_service.ingest.store_validation import StoreValidator
from component_service.ingest.summary import summarize_rows
from component_service.ingest.writer import ImportWriter
from component_service.storage.ledger import ChildLinkCache
from tracegrid.components.v1.components_pb2 import ImportComponentsRequest, ImportComponentsResponse, Row

PROGRESS_INTERVAL_SECONDS = 0.25


class _OutcomeCounts(NamedTuple):
    updated_count: int
    differing_count: int
    differing_new_count: int
    """The number of components that were created, but with a link or a hold that the store rejected."""


async def import_rows(
    store: Store,
    link_cache: ChildLinkCache,
    coordinator: WriteCoordinator,
    principal: str,
    requests: AsyncIterator[ImportComponentsRequest],
) -> AsyncGenerator[ImportComponentsResponse]:
    """Import the rows of `requests`, and yield progress and problems. The writes are attributed to `principal`."""
    async with open_staging_database() as staging:
        options = await _stage_requests(staging, requests)
        # A cancelled request stream can appear complete. Sending this response then fails, which ends the import.
        yield ImportComponentsResponse(total=staging.component_count)

        if await staging.select_in_thread("SELECT id FROM holds WHERE is_released LIMIT 1"):
            require_write_scope("import a release from a hold")
        await validate_staged_rows(staging)
        start_request_id = await compute_start_request_id(staging)
        comparer = StoreComparer(staging, store, options.update, await read_start_clock(store, start_request_id))
        validator = StoreValidator(staging, store, link_cache)
        await validator.validate_rows(comparer, create_missing_parents=options.create_missing_parents)
        if error_count := staging.problem_counts[ProblemKind.VALIDATION_ERROR]:
            while problems := staging.fetch_unsent_problems(ProblemKind.VALIDATION_ERROR):
                yield ImportComponentsResponse(total=staging.component_count, problems=problems)
            noun = "problem" if error_count == 1 else "problems"
            raise InvalidArgument(
                f"found {error_count:,} {noun} in the rows, so nothing was written", reason="INVALID_ROWS"
            )

        summary = await summarize_rows(staging)
        writer = ImportWriter(staging, store, coordinator, principal, comparer)
        partitions = await writer.partition_write_order()
        new_count = sum(map(len, partitions))

        async def write_rows() -> None:
            follow_up_writer = FollowUpWriter(staging, store, writer)
            await follow_up_writer.record_start(start_request_id)
            comparer.resume_clock = await read_start_clock(store, start_request_id)
            await writer.write_partitions(partitions)
            await follow_up_writer.write_steps()

        def build_response(counts: _OutcomeCounts) -> ImportComponentsResponse:
            created_count = new_count if options.dry_run else writer.created_count
            stored_count = staging.component_count - new_count + writer.concurrently_created_count
            return ImportComponentsResponse(
                total=staging.component_count,
                created=created_count - counts.differing_new_count,
                updated=counts.updated_count,
                skipped=stored_count - counts.updated_count - (counts.differing_count - counts.differing_new_count),
                differing=counts.differing_count,
                problems=staging.fetch_unsent_problems(ProblemKind.DIFFERENCE),
                summary=summary,
            )

        counts = await _count_outcomes(staging)
        if not options.dry_run:
            write_task = asyncio.create_task(write_rows())
            try:
                while not write_task.done():
                    yield build_response(counts)
                    await asyncio.wait([write_task], timeout=PROGRESS_INTERVAL_SECONDS)
                write_task.result()
            finally:
                write_task.cancel()
                await asyncio.gather(write_task, return_exceptions=True)
            counts = await _count_outcomes(staging)
        while (response := build_response(counts)).problems:
            yield response
        yield response


async def _count_outcomes(staging: StagingDatabase) -> _OutcomeCounts:
    (counts,) = await staging.select_in_thread("""
        SELECT
            (SELECT count(*) FROM updated_ids WHERE id NOT IN differing_ids),
            (SELECT count(*) FROM differing_ids),
            (SELECT count(*) FROM differing_ids WHERE id NOT IN stored_ids)
    """)
    return _OutcomeCounts(*counts)


async def _stage_requests(
    staging: StagingDatabase, requests: AsyncIterator[ImportComponentsRequest]
) -> ImportComponentsRequest:
    """Stage all rows. Return the first request, which has the options."""
    first_request, received_count = None, 0
    async for request in requests:
        if first_request is None:
            first_request = request
        for batch in batched(request.rows, ROWS_PER_PAGE, strict=False):
            parsed_rows = [
                parsed_row
                for default_number, row in enumerate(batch, received_count + 1)
                if (parsed_row := _parse_or_report(staging, row, row.number or default_number))
            ]
            staging.add_rows(parsed_rows)
            received_count += len(batch)
            await yield_to_other_calls()
    return first_request or ImportComponentsRequest()


def _parse_or_report(staging: StagingDatabase, row: Row, row_number: int) -> ParsedRow | None:
    try:
        return parse_row(row_number, row)
    except InvalidArgument as error:
        staging.add_problem(row.id[: limits.MAX_TEXT_BYTES], str(error), [row_number])
        # Stage a valid id anyway, or each of the row's children would be reported for a missing parent.
        has_valid_id = 0 < len(row.id.encode()) <= limits.MAX_TEXT_BYTES
        return ParsedRow(row_number, CreateComponent(row.id)) if has_valid_id else None
