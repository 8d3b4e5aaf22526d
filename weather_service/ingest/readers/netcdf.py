"""Local NetCDF files."""

import mmap
import os
import threading
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from weather_service.ingest.readers.cf import describe_arrays
from weather_service.ingest.readers.cf_arrays import CfArray, CfFile
from weather_service.ingest.readers.source import Source
from weather_service.ingest.readers.validation import TRUNCATED_MESSAGE
from weather_service.ingest.variables import Variable

LIBRARY_ERRORS = (RuntimeError, ValueError, TypeError, AttributeError, IndexError, KeyError, MemoryError)

_LIBRARY_LOCK = threading.Lock()  # netCDF-C is not thread-safe, and a Dask worker has several threads


def describe_netcdf(source: Source) -> list[Variable]:
    path = Path(source.location)
    with _open_netcdf(source) as file:
        if file.data_model.startswith("NETCDF3"):
            _validate_not_truncated(source, path)
        arrays = {name: _to_cf_array(variable) for name, variable in file.variables.items()}
        return describe_arrays(source, CfFile(arrays, _read_attributes(file)), open_array, lambda: path.stat().st_size)


@contextmanager
def open_array(source: Source, name: str) -> Generator[CfArray]:
    with _open_netcdf(source) as file:
        variable = file.variables[name]
        if isinstance(variable.chunking(), list):
            variable.set_var_chunk_cache(size=0)  # tiles are aligned with chunks, so no chunk is read twice
        yield _to_cf_array(variable)


@contextmanager
def _open_netcdf(source: Source) -> Generator[netCDF4.Dataset]:
    filename = os.fsencode(source.location).decode("latin-1")  # preserves the bytes of a name that is not UTF-8
    with _LIBRARY_LOCK, source.translate_errors(*LIBRARY_ERRORS), netCDF4.Dataset(filename, encoding="latin-1") as file:
        file.set_auto_maskandscale(False)
        yield file


def _read_attributes(owner: Any) -> dict[str, Any]:
    return {name: owner.getncattr(name) for name in owner.ncattrs()}


def _to_cf_array(variable: Any) -> CfArray:
    chunking = variable.chunking()
    return make_cf_array(variable, _read_attributes(variable), chunking if isinstance(chunking, list) else None)


def make_cf_array(variable: Any, attributes: dict[str, Any], chunks: Sequence[int] | None) -> CfArray:
    """`variable` has `dimensions`, `shape` and `dtype`, in any library. `chunks` is None for contiguous storage."""
    dtype = np.dtype(variable.dtype)
    fill_attributes = [attributes[name] for name in ("_FillValue", "missing_value") if name in attributes]
    if dtype.kind == "f" and "_FillValue" not in attributes:
        fill_attributes.append(dtype.type(netCDF4.default_fillvals[dtype.str[1:]]))  # the value of unwritten elements
    fill_values = tuple(
        value for attribute in fill_attributes for value in np.ravel(attribute) if isinstance(value, np.number)
    )
    chunk_shape = tuple(chunks or [1] * len(variable.shape))
    is_numeric = dtype.kind in "iuf"
    return CfArray(variable.dimensions, variable.shape, chunk_shape, is_numeric, attributes, fill_values, variable)


def _validate_not_truncated(source: Source, path: Path) -> None:
    """Read the last element of each variable through a memory map.

    The library returns zeros past the end of a NetCDF 3 file, but raises an error past the end of a memory buffer.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
        try:
            with netCDF4.Dataset("memory", memory=memory) as mapped_file:
                for variable in mapped_file.variables.values():
                    if all(variable.shape):
                        variable.set_auto_maskandscale(False)
                        variable[(-1,) * variable.ndim]
        except (OSError, RuntimeError) as error:
            raise source.make_error(TRUNCATED_MESSAGE) from error
