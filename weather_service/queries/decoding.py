"""Conversion of many cells' blocks to one array: decoding, de-accumulation, derivation and unit conversion."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from common.errors import DataLoss
from weather_service.domain.deaccumulation import deaccumulate_series
from weather_service.domain.measures import NON_NEGATIVE_MEASURES
from weather_service.domain.months import Month, get_first_hour, get_hour_count, get_month_of_hour
from weather_service.domain.series import HourlySeries, get_provisional_mask, merge_values
from weather_service.domain.units import Conversion
from weather_service.queries.catalog_cache import AvailableDerivation, AvailableMeasure
from weather_service.storage import codec
from weather_service.storage.catalog import StoredMeasure, format_sort_key


class CellBlocks(NamedTuple):
    """The encoded blocks of a batch of cells. `blocks[name][i]` has cell i's blocks of the stored measure `name`."""

    available: AvailableMeasure
    cell_keys: Sequence[str]
    centres: Sequence[tuple[float, float]]
    blocks: Mapping[str, Sequence[Mapping[Month, bytes]]]

    def find_cells_with_blocks(self) -> list[bool]:
        return list(map(any, zip(*self.blocks.values(), strict=True)))

    def decode_series(self, valid_times: range, conversion: Conversion) -> HourlySeries:
        """Return the values with timestamps in `valid_times`, which are hours since 1970."""
        values, provisional, weights, spans = self._decode_measure(self.available, valid_times)
        if spans is not None:
            spans = spans._replace(hourly_means=conversion.convert_values(spans.hourly_means))
        return HourlySeries(conversion.convert_values(values), provisional, weights, spans)

    def _decode_measure(self, available: AvailableMeasure, valid_times: range) -> HourlySeries:
        non_negative = available.measure.name in NON_NEGATIVE_MEASURES
        stored_series = [self._decode_stored(stored, valid_times, non_negative) for stored in available.stored]
        series = reduce(_merge_series, stored_series) if stored_series else None
        for derivation in available.derivations:
            if series is None:
                series = self._derive_series(derivation, valid_times)
            elif np.isnan(series.values).any():
                series = _fill_missing(series, self._derive_series(derivation, valid_times))
        assert series is not None
        return series

    def _derive_series(self, available: AvailableDerivation, valid_times: range) -> HourlySeries:
        derivation = available.derivation
        inputs = [self._decode_measure(source, valid_times) for source in available.inputs]
        arrays = [series.values for series in inputs]
        with np.errstate(all="ignore"):
            values = derivation.formula(*arrays, *((self.centres, valid_times) if derivation.uses_position else ()))
            weights = derivation.weight_formula(*arrays) if derivation.weight_formula else None
        masks = [series.provisional for series in inputs if series.provisional is not None]
        return HourlySeries(values, reduce(np.logical_or, masks) & ~np.isnan(values) if masks else None, weights)

    def _decode_stored(self, stored: StoredMeasure, valid_times: range, non_negative: bool) -> HourlySeries:
        start, stop = valid_times.start, valid_times.stop
        if not stored.cumulative:
            return self._decode_blocks(stored.measure.name, start, stop)
        cumulative = self._decode_blocks(stored.measure.name, start - 1, stop)
        return deaccumulate_series(cumulative, start, non_negative=non_negative)

    def _decode_blocks(self, name: str, start: int, stop: int) -> HourlySeries:
        months = range(get_month_of_hour(start), get_month_of_hour(stop - 1) + 1)
        first_hour, hour_counts = get_first_hour(months.start), list(map(get_hour_count, months))
        values = np.empty((len(self.cell_keys), sum(hour_counts)), np.float32)
        blocks = [cell_blocks.get(month, codec.NO_BLOCK) for cell_blocks in self.blocks[name] for month in months]
        try:
            provisional = codec.decode_blocks_into(blocks, hour_counts * len(values), values.reshape(-1))
        except DataLoss:
            self._validate_blocks(name)
            raise
        requested = np.s_[:, start - first_hour : stop - first_hour]
        return HourlySeries(
            values[requested], None if provisional is None else provisional.reshape(values.shape)[requested]
        )

    def _validate_blocks(self, name: str) -> None:
        """Raise DataLoss with the keys of the first corrupt block."""
        for cell_key, cell_blocks in zip(self.cell_keys, self.blocks[name], strict=True):
            for month, block in cell_blocks.items():
                try:
                    codec.decode_block(block, get_hour_count(month))
                except DataLoss as error:
                    raise DataLoss(f"{format_sort_key(name, month)} at {cell_key}: {error}") from error


def _merge_series(first: HourlySeries, second: HourlySeries) -> HourlySeries:
    """Combine two stored sources of one measure, as two loads of one source would be combined."""
    merged = merge_values(second.values, get_provisional_mask(second), first.values, get_provisional_mask(first))
    return HourlySeries(*merged, spans=first.spans or second.spans)


def _fill_missing(series: HourlySeries, derived: HourlySeries) -> HourlySeries:
    missing = np.isnan(series.values)
    provisional = np.where(missing, get_provisional_mask(derived), get_provisional_mask(series))
    return HourlySeries(np.where(missing, derived.values, series.values), provisional, spans=series.spans)
