"""NetCDF at a URL, of which only the header and the required chunks are fetched."""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import h5netcdf

from weather_service.ingest.readers import netcdf3
from weather_service.ingest.readers.cf import describe_arrays
from weather_service.ingest.readers.cf_arrays import CfArray, CfFile
from weather_service.ingest.readers.netcdf import LIBRARY_ERRORS, make_cf_array
from weather_service.ingest.readers.remote import BLOCK_BYTES, RemoteFile
from weather_service.ingest.readers.source import Source
from weather_service.ingest.readers.validation import TRUNCATED_MESSAGE
from weather_service.ingest.variables import Variable


def describe_remote_netcdf(source: Source) -> list[Variable]:
    with _open_file(source) as (file, size):
        return describe_arrays(source, file, open_array, lambda: size)


@contextmanager
def open_array(source: Source, name: str) -> Generator[CfArray]:
    with _open_file(source) as (file, _):
        yield file.arrays[name]


@contextmanager
def _open_file(source: Source) -> Generator[tuple[CfFile, int]]:
    """Yield the file and its size in bytes."""
    assert source.remote is not None
    with source.translate_errors(*LIBRARY_ERRORS):
        signature, size = source.remote.read_prefix(BLOCK_BYTES)
        remote_file = RemoteFile(source.remote, size)
        if signature.startswith(b"CDF"):
            variables, attributes = netcdf3.read_header(source.remote, cast(BinaryIO, remote_file))
            if any(variable.end_offset > size for variable in variables.values()):
                raise source.make_error(TRUNCATED_MESSAGE)
            arrays = {name: make_cf_array(variable, variable.attributes, None) for name, variable in variables.items()}
            yield CfFile(arrays, attributes), size
        else:
            with h5netcdf.File(remote_file, "r", phony_dims="sort") as file:
                arrays = {name: _to_cf_array(variable) for name, variable in file.variables.items()}
                yield CfFile(arrays, _decode_attributes(file.attrs)), size


def _to_cf_array(variable: Any) -> CfArray:
    return make_cf_array(variable, _decode_attributes(variable.attrs), variable.chunks)


def _decode_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """h5netcdf returns some strings as bytes."""
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in attributes.items()
    }
