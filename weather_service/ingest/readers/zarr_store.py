"""Zarr 2 and 3 as xarray writes them, in a directory or at a URL."""

import base64
import struct
from collections.abc import Callable, Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import FailedPrecondition, TracegridError
from weather_service.ingest.readers.cf import describe_arrays
from weather_service.ingest.readers.cf_arrays import CfArray, CfFile
from weather_service.ingest.readers.source import Source
from weather_service.ingest.variables import Variable


@dataclass(frozen=True)
class _RetryingArray:
    source: Source
    array: Any

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def __getitem__(self, index: Any) -> Any:
        return _call_store(self.source, lambda: self.array[index])


def describe_zarr(source: Source) -> list[Variable]:
    def get_file_bytes() -> int | None:
        if "://" in source.location:  # listing a remote store could take longer than loading it
            return None
        return sum(path.stat().st_size for path in Path(source.location).rglob("*") if path.is_file())

    with _import_zarr(source) as zarr:
        group = _call_store(source, lambda: zarr.open_group(_open_store(zarr, source), mode="r"))
        arrays = {
            name: _to_cf_array(source, array) for name, array in _call_store(source, lambda: sorted(group.arrays()))
        }
        return describe_arrays(source, CfFile(arrays, dict(group.attrs)), open_array, get_file_bytes)


@contextmanager
def open_array(source: Source, name: str) -> Generator[CfArray]:
    with _import_zarr(source) as zarr:
        array = _call_store(source, lambda: zarr.open_array(_open_store(zarr, source), path=name, mode="r"))
        yield _to_cf_array(source, array)


def _open_store(zarr: Any, source: Source) -> Any:
    return zarr.storage.ObjectStore(source.remote.open_prefix(), read_only=True) if source.remote else source.location


def _call_store[R](source: Source, request: Callable[[], R]) -> R:
    return source.remote.run_request(request) if source.remote else request()


@contextmanager
def _import_zarr(source: Source) -> Generator[Any]:
    """Yield the optional `zarr` module, and convert its errors to an InvalidArgument that names `source`."""
    try:
        import zarr
    except ImportError as error:
        raise FailedPrecondition("reading Zarr requires the zarr extra: pip install 'tracegrid[zarr]'") from error
    try:
        yield zarr
    except TracegridError:
        raise
    except Exception as error:  # each file system and each compressor has its own exception types
        raise source.make_error(f"cannot be read as Zarr: {error}") from error


def _to_cf_array(source: Source, array: Any) -> CfArray:
    attributes = dict(array.attrs)
    is_numeric = array.dtype.kind in "iuf"
    if array.metadata.zarr_format == 2:
        dimensions, fill_value = attributes.get("_ARRAY_DIMENSIONS"), array.metadata.fill_value
    else:
        dimensions, fill_value = array.metadata.dimension_names, attributes.get("_FillValue")
        if is_numeric and isinstance(fill_value, str):
            (fill_value,) = struct.unpack("<d", base64.b64decode(fill_value))
    candidates = fill_value, attributes.get("missing_value")
    fill_values = tuple(value for value in candidates if is_numeric and value is not None)
    raw = _RetryingArray(source, array)
    return CfArray(tuple(dimensions or ()), array.shape, array.chunks, is_numeric, attributes, fill_values, raw)
