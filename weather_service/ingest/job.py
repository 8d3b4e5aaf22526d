"""The entry points of a load: find the files, read their metadata, plan the load, and execute or estimate the plan."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from common.errors import InvalidArgument, Unavailable
from common.store import MissingTable, open_store
from common.store.location import is_embedded
from common.store.schema import open_initialized_store, read_metadata, read_settings
from weather_service.ingest.costs import Cost, estimate_cost
from weather_service.ingest.loader import ProgressCallback, execute_plan
from weather_service.ingest.plan import LoadOptions, LoadPlan, plan_load
from weather_service.ingest.readers.detection import InputFile, describe_file, find_files
from weather_service.ingest.scratch import open_scratch_directory
from weather_service.ingest.tile_tasks import WorkerStore
from weather_service.ingest.variables import Variable
from weather_service.ingest.workers import WorkerPool, open_dask_pool, open_local_pool
from weather_service.ingest.writer import WriteCounts
from weather_service.storage import catalog

type StartPhase = Callable[[str, int], ProgressCallback]
"""Takes the name and the total size of a phase, and returns the callback for its progress."""

CPU_COST_PER_CSV_BYTE = 8  # parsing one byte takes as long as encoding this many values


@dataclass(frozen=True)
class LoadJob:
    files: Sequence[str]
    store_location: str
    options: LoadOptions = field(default_factory=LoadOptions)
    measures: Sequence[str] = ()
    worker_count: int | None = None
    scheduler: str | None = None
    scratch_parent: Path | None = None


async def run_load(job: LoadJob, start_phase: StartPhase = lambda *_: lambda _: None) -> tuple[LoadPlan, WriteCounts]:
    dataset_name = catalog.normalize_dataset_name(job.options.dataset)
    with open_scratch_directory(job.scratch_parent) as scratch_directory:
        async with open_initialized_store(job.store_location, catalog.SCHEMA) as store:
            files = _find_files(job, scratch_directory)
            with _open_reader_pool(job, files) as reader_pool:
                variables = await _describe_files(files, reader_pool, start_phase)
                stored = await catalog.read_dataset(store, dataset_name)
                plan = await reader_pool.run(partial(plan_load, variables, stored, job.options))
                if not plan.groups:
                    return plan, WriteCounts()
                with _open_encoder_pool(job, plan, reader_pool) as pool:
                    on_progress = start_phase("Loading", plan.value_count)
                    workers_write = pool.uses_processes and not is_embedded(job.store_location)
                    worker_store = WorkerStore(job.store_location, job.scratch_parent) if workers_write else None
                    return plan, await execute_plan(store, plan, pool, scratch_directory, on_progress, worker_store)


async def run_dry_run(job: LoadJob, start_phase: StartPhase = lambda *_: lambda _: None) -> tuple[LoadPlan, Cost]:
    """Validate `job` as `run_load` does and estimate its cost, without writing. The store need not be initialized."""
    async with open_store(job.store_location, catalog.SCHEMA.service) as store:
        try:
            if job.options.update and await read_metadata(store, catalog.SCHEMA):
                await read_settings(store, catalog.SCHEMA)  # format 1 has no coverage to compare the files with
            stored = await catalog.read_dataset(store, catalog.normalize_dataset_name(job.options.dataset))
        except MissingTable:
            stored = None
    with open_scratch_directory(job.scratch_parent) as scratch_directory:
        files = _find_files(job, scratch_directory)
        with _open_reader_pool(job, files) as reader_pool:
            variables = await _describe_files(files, reader_pool, start_phase)
            plan = await reader_pool.run(partial(plan_load, variables, stored, job.options))
            return plan, await reader_pool.run(partial(estimate_cost, plan))


def _find_files(job: LoadJob, scratch_directory: Path) -> list[InputFile]:
    provisional, cumulative = job.options.provisional, job.options.cumulative
    return find_files(job.files, scratch_directory, job.measures, provisional=provisional, cumulative=cumulative)


def _open_reader_pool(job: LoadJob, files: Sequence[InputFile]) -> AbstractContextManager[WorkerPool]:
    """GRIB is always decoded in a worker process, because a corrupt header can crash ecCodes."""
    if job.scheduler is not None:
        return open_dask_pool(job.scheduler)
    if any(file.format == "grib" for file in files):
        return open_local_pool(0, job.worker_count, may_crash=True)
    sizes = [file.scan_bytes for file in files]
    parallel_cost = (sum(sizes) - max(sizes)) * CPU_COST_PER_CSV_BYTE  # more workers do not speed up the largest file
    return open_local_pool(parallel_cost, job.worker_count if parallel_cost else 1)


def _open_encoder_pool(job: LoadJob, plan: LoadPlan, reader_pool: WorkerPool) -> AbstractContextManager[WorkerPool]:
    if reader_pool.uses_processes:
        return nullcontext(reader_pool)
    return open_local_pool(sum(group.estimated_cpu_cost for group in plan.groups), job.worker_count)


async def _describe_files(files: Sequence[InputFile], pool: WorkerPool, start_phase: StartPhase) -> list[Variable]:
    on_progress, variables, described_count = start_phase("Reading", len(files)), [], 0
    try:
        async for _, file_variables in pool.map_ordered(describe_file, files):
            variables += file_variables
            described_count += 1
            on_progress(1)
    except Unavailable as error:
        if file := await _find_crashing_file(files[described_count:]):
            raise file.source.make_error("is corrupt, and crashes its reader: download it again") from error
        raise
    if missing := files[0].source.requested_measures - {variable.measure.name for variable in variables}:
        raise InvalidArgument(f"the files contain no hourly variable named {', '.join(sorted(missing))}")
    return variables


async def _find_crashing_file(files: Sequence[InputFile]) -> InputFile | None:
    """Describe `files` one at a time, because a crash fails every pending task of a process pool."""
    with open_local_pool(0, 1, may_crash=True) as pool:
        for file in files:
            try:
                await pool.run(partial(describe_file, file))
            except Unavailable:
                return file
    return None
