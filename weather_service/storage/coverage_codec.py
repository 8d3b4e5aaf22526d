"""The stored form of a Coverage: MessagePack, compressed with zlib. Sorted integers are stored as differences."""

import zlib

import msgspec
import numpy as np
from msgspec import Struct, field

from weather_service.domain.coverage import Coverage, MeasureHours
from weather_service.domain.intervals import IntArray, IntervalSet

COMPRESSION_LEVEL = 3  # the default of 6 takes several times as long for a million scattered cells

type _Differences = list[int]


class _StoredHours(Struct, frozen=True):
    read: _Differences = field(name="read")
    loaded: _Differences = field(name="loaded")
    final: _Differences = field(name="final")
    pending_by_load: list[tuple[int, _Differences]] = field(name="pending")


class _StoredCoverage(Struct, frozen=True):
    boundaries: _Differences = field(name="boundaries")
    region_indexes: list[int] = field(name="region_indexes")
    regions: list[dict[str, _StoredHours]] = field(name="regions")


def encode_coverage(coverage: Coverage) -> bytes:
    regions = [{name: _encode_hours(hours) for name, hours in region.items()} for region in coverage.regions]
    stored = _StoredCoverage(_to_differences(coverage.boundaries), coverage.region_indexes.tolist(), regions)
    return zlib.compress(msgspec.msgpack.encode(stored), COMPRESSION_LEVEL)


def decode_coverage(data: bytes) -> Coverage:
    """Raise zlib.error or msgspec.DecodeError if `data` is corrupt."""
    stored = msgspec.msgpack.decode(zlib.decompress(data), type=_StoredCoverage)
    regions = [{name: _decode_hours(hours) for name, hours in region.items()} for region in stored.regions]
    return Coverage(_decode_set(stored.boundaries).boundaries, np.array(stored.region_indexes, np.int64), regions)


def _encode_hours(hours: MeasureHours) -> _StoredHours:
    read, loaded, final = (_to_differences(subset.boundaries) for subset in (hours.read, hours.loaded, hours.final))
    pending_by_load = [(load_id, _to_differences(pending.boundaries)) for load_id, pending in hours.pending_by_load]
    return _StoredHours(read, loaded, final, pending_by_load)


def _decode_hours(stored: _StoredHours) -> MeasureHours:
    pending_by_load = tuple((load_id, _decode_set(pending)) for load_id, pending in stored.pending_by_load)
    return MeasureHours(
        _decode_set(stored.read), _decode_set(stored.loaded), _decode_set(stored.final), pending_by_load
    )


def _to_differences(values: IntArray) -> _Differences:
    differences: _Differences = np.diff(values, prepend=0).tolist()
    return differences


def _decode_set(differences: _Differences) -> IntervalSet:
    return IntervalSet(np.cumsum(differences, dtype=np.int64))
