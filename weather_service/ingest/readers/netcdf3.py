"""NetCDF 3 at a URL. The NetCDF library cannot read from a file object, so this module parses the header.

The format is specified in the NetCDF User's Guide, under "File Format Specifications".
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from weather_service.ingest.readers.remote import RemoteObject

DTYPES = dict(enumerate(map(np.dtype, ["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"]), 1))
MAX_HEADER_FIELD_BYTES = 16 * 1024**2
TRAILING_DIMENSION_COUNT = 2  # a byte range spans the selected rows of one field


@dataclass(frozen=True)
class Netcdf3Array:
    remote: RemoteObject
    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attributes: dict[str, Any]
    offset: int
    strides: tuple[int, ...]
    """In bytes. The first stride of a record variable spans the records of all variables."""

    @property
    def end_offset(self) -> int:
        last_offset = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + last_offset + self.dtype.itemsize if all(self.shape) else 0

    def __getitem__(self, index: Any) -> Any:
        """`index` is `...`, or has an integer or a slice without a step for each dimension."""
        indexers = [slice(None)] * len(self.shape) if index is ... else index
        ranges = [
            range(size)[indexer if isinstance(indexer, slice) else slice(indexer, indexer + 1)]
            for size, indexer in zip(self.shape, indexers, strict=True)
        ]
        split = min(len(ranges), max(1, len(ranges) - TRAILING_DIMENSION_COUNT))
        box_shape, box_strides = [len(axis) for axis in ranges[split:]], self.strides[split:]
        length = int(np.dot(np.subtract(box_shape, 1), box_strides)) + self.dtype.itemsize
        corners = np.array([*product(*ranges[:split], *(axis[:1] for axis in ranges[split:]))], np.int64)
        offsets = (self.offset + corners @ np.array(self.strides, np.int64)).tolist()
        buffers = self.remote.read_ranges([(offset, length) for offset in offsets])
        values = np.array([np.ndarray(box_shape, self.dtype, data, strides=box_strides) for data in buffers])
        shape = [len(axis) for axis, indexer in zip(ranges, indexers, strict=True) if isinstance(indexer, slice)]
        return values.astype(self.dtype.newbyteorder("=")).reshape(shape)


class _VariableHeader(NamedTuple):
    name: str
    dimension_ids: list[int]
    attributes: dict[str, Any]
    dtype: np.dtype[Any]
    offset: int


class _HeaderParser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = file.read(4)[3]
        self._count_bytes, self._offset_bytes = 8 if version == 5 else 4, 4 if version == 1 else 8

    def read_count(self) -> int:
        return int.from_bytes(self._read_padded(self._count_bytes))

    def read_dimensions(self) -> list[tuple[str, int]]:
        return [(self._read_name(), self.read_count()) for _ in self._read_list_indexes()]

    def read_attributes(self) -> dict[str, Any]:
        return {self._read_name(): self._read_attribute_value() for _ in self._read_list_indexes()}

    def read_variables(self) -> list[_VariableHeader]:
        return [self._read_variable() for _ in self._read_list_indexes()]

    def _read_variable(self) -> _VariableHeader:
        name, dimension_ids = self._read_name(), [self.read_count() for _ in range(self.read_count())]
        attributes, dtype = self.read_attributes(), self._read_dtype()
        self.read_count()  # the variable's size, which overflows at 4 GiB
        return _VariableHeader(
            name, dimension_ids, attributes, dtype, int.from_bytes(self._read_padded(self._offset_bytes))
        )

    def _read_attribute_value(self) -> Any:
        dtype = self._read_dtype()
        data = self._read_padded(self.read_count() * dtype.itemsize)
        if dtype.kind == "S":
            return data.rstrip(b"\0").decode(errors="replace")
        values = np.frombuffer(data, dtype)
        return values[0] if len(values) == 1 else values

    def _read_list_indexes(self) -> range:
        self._read_padded(4)  # the list's tag
        return range(self.read_count())

    def _read_name(self) -> str:
        return self._read_padded(self.read_count()).decode()

    def _read_dtype(self) -> np.dtype[Any]:
        return DTYPES[int.from_bytes(self._read_padded(4))]

    def _read_padded(self, byte_count: int) -> bytes:
        if byte_count > MAX_HEADER_FIELD_BYTES or len(data := self._file.read(_pad_size(byte_count))) < byte_count:
            raise ValueError("its header is corrupt")
        return data[:byte_count]


def read_header(remote: RemoteObject, file: BinaryIO) -> tuple[dict[str, Netcdf3Array], dict[str, Any]]:
    """Return the variables and the global attributes."""
    parser = _HeaderParser(file)
    record_count, dimensions = parser.read_count(), parser.read_dimensions()
    attributes, variables = parser.read_attributes(), parser.read_variables()

    # The record dimension is declared with size 0. Records are padded, unless there is only one record variable.
    shapes = {variable.name: [dimensions[index][1] for index in variable.dimension_ids] for variable in variables}
    record_sizes = [
        math.prod(shapes[variable.name][1:]) * variable.dtype.itemsize
        for variable in variables
        if shapes[variable.name][:1] == [0]
    ]
    record_stride = record_sizes[0] if len(record_sizes) == 1 else sum(map(_pad_size, record_sizes))
    arrays = {}
    for name, dimension_ids, variable_attributes, dtype, offset in variables:
        shape = shapes[name]
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        if shape[:1] == [0]:
            shape[0], strides[0] = record_count, record_stride
        names = tuple(dimensions[index][0] for index in dimension_ids)
        arrays[name] = Netcdf3Array(remote, names, tuple(shape), dtype, variable_attributes, offset, tuple(strides))
    return arrays, attributes


def _pad_size(byte_count: int) -> int:
    return byte_count + -byte_count % 4
