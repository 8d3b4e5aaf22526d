"""Finds the files of a load, and detects each one's format from its content, as downloads often have the wrong name."""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from glob import glob
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from common.errors import FailedPrecondition
from weather_service.ingest.measure_mapping import sanitize_name
from weather_service.ingest.readers.archive import extract_archive
from weather_service.ingest.readers.isolation import run_isolated
from weather_service.ingest.readers.source import ReadOptions, Source
from weather_service.ingest.readers.time_series import describe_csv
from weather_service.ingest.variables import Variable

NETCDF_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
SIGNATURE_BYTES = 4
ZARR_METADATA_FILES = (".zgroup", "zarr.json")
REMOTE_SCHEMES = ("s3://", "gs://", "gcs://", "http://", "https://")
REMOTE_MODULES = ("obstore", "h5netcdf", "h5py")

type FileFormat = Literal["netcdf", "grib", "csv", "zarr"]


@dataclass(frozen=True)
class InputFile:
    source: Source
    format: FileFormat
    scan_bytes: int = 0
    """The size of the text that `describe_file` must parse."""


def find_files(
    locations: Sequence[str],
    scratch_directory: Path,
    measures: Collection[str] = (),
    *,
    provisional: bool = False,
    cumulative: bool | None = None,
) -> list[InputFile]:
    """Expand globs, detect formats and extract archives. `measures` selects variables; empty selects all."""
    options = ReadOptions(frozenset(map(sanitize_name, measures)), cumulative, provisional)
    sources = (Source(location, location, options) for location in locations)
    return [file for source in sources for file in _expand_source(source, scratch_directory)]


def describe_file(file: InputFile) -> list[Variable]:
    """Return the variables of `file`. Readers are imported lazily, because their libraries are slow to import."""
    match file.format:
        case "netcdf":
            variables = run_isolated(_describe_netcdf, file.source)
        case "grib":
            from weather_service.ingest.readers.grib import describe_grib

            variables = describe_grib(file.source)
        case "csv":
            variables = describe_csv(file.source)
        case "zarr":
            from weather_service.ingest.readers.zarr_store import describe_zarr

            variables = describe_zarr(file.source)
    return [replace(variable, is_remote=True) for variable in variables] if "://" in file.source.location else variables


def _describe_netcdf(source: Source) -> list[Variable]:
    if source.remote:
        from weather_service.ingest.readers.remote_netcdf import describe_remote_netcdf

        return describe_remote_netcdf(source)
    from weather_service.ingest.readers.netcdf import describe_netcdf

    return describe_netcdf(source)


def _expand_source(source: Source, scratch_directory: Path) -> Iterator[InputFile]:
    if source.location.lower().startswith(REMOTE_SCHEMES):
        if not all(map(find_spec, REMOTE_MODULES)):
            raise FailedPrecondition("reading a URL requires the remote extra: pip install 'tracegrid[remote]'")
        yield from _expand_url(source, scratch_directory)
    elif "://" in source.location:
        yield InputFile(source, "zarr")  # any other protocol of fsspec
    else:
        paths = [] if Path(source.location).exists() else sorted(glob(source.location))
        for path in paths or [source.location]:
            yield from _detect_local_files(replace(source, location=path, name=path), scratch_directory)


def _expand_url(source: Source, scratch_directory: Path) -> Iterator[InputFile]:
    from weather_service.ingest.readers.remote_detection import probe_url

    for match, probe in probe_url(source, SIGNATURE_BYTES, ZARR_METADATA_FILES):
        assert match.remote is not None
        if probe.is_directory:
            yield InputFile(match, "zarr")
        elif probe.supports_ranges and (file_format := _find_gridded_format(probe.signature)):
            yield InputFile(match, file_format)
        else:
            path = Path(tempfile.mkdtemp(dir=scratch_directory), "download")
            with match.translate_errors():
                match.remote.download_to(path)
            yield from _detect_local_files(replace(match, location=str(path), remote=None), scratch_directory)


def _find_gridded_format(signature: bytes) -> FileFormat | None:
    return "netcdf" if signature in NETCDF_SIGNATURES else "grib" if signature == b"GRIB" else None


def _detect_local_files(source: Source, scratch_directory: Path, *, in_archive: bool = False) -> Iterator[InputFile]:
    path = Path(source.location).resolve()  # a worker may have a different working directory
    source = replace(source, location=str(path))
    if any((path / name).exists() for name in ZARR_METADATA_FILES):
        yield InputFile(source, "zarr")
        return
    if path.is_dir():
        raise source.make_error(
            f"is a directory but not a Zarr store: specify its files, as in {Path(source.name, '*.nc')}"
        )
    if not path.is_file():
        raise source.make_error("is not a regular file" if path.exists() else "does not exist")
    with source.translate_errors(), path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    if not signature:
        raise source.make_error("is empty")
    if file_format := _find_gridded_format(signature):
        yield InputFile(source, file_format)
    elif signature not in ZIP_SIGNATURES:
        yield InputFile(source, "csv", path.stat().st_size)
    elif in_archive:
        raise source.make_error("is a nested zip archive: extract the outer archive first")
    else:
        for member in extract_archive(source, Path(tempfile.mkdtemp(dir=scratch_directory))):
            yield from _detect_local_files(member, scratch_directory, in_archive=True)
