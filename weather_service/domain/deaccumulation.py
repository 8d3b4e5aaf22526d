"""Conversion of values that are cumulative since 00 UTC to hourly accumulations."""

import numpy as np

from weather_service.domain.series import AccumulationSpans, BoolArray, FloatArray, HourlySeries


def deaccumulate_series(cumulative: HourlySeries, start: int, *, non_negative: bool) -> HourlySeries:
    """Return the hours from the valid time `start`. `cumulative` begins one hour earlier.

    Packing error can make a cumulative value decrease slightly, so `non_negative` clamps the differences at 0.
    """
    totals, flags = cumulative.values, cumulative.provisional
    resets = slice((1 - start) % 24, None, 24)  # the values at 00 UTC: the next hour accumulates from 0
    bases, base_flags = totals.copy(), None if flags is None else flags.copy()
    bases[:, resets] = 0
    values = totals[:, 1:] - bases[:, :-1]
    missing, provisional = np.isnan(values), None
    if flags is not None and base_flags is not None:
        base_flags[:, resets] = False
        provisional = (flags[:, 1:] | base_flags[:, :-1]) & ~missing

    spans = None
    if (missing & ~np.isnan(totals[:, 1:])).any():  # a value follows a gap
        spans = _find_spans(cumulative, bases, base_flags)
        if non_negative:
            np.maximum(spans.hourly_means, 0, out=spans.hourly_means)
    return HourlySeries(np.maximum(values, 0) if non_negative else values, provisional, spans=spans)


def _find_spans(cumulative: HourlySeries, bases: FloatArray, base_flags: BoolArray | None) -> AccumulationSpans:
    """A span runs from one known base to the next, so it never crosses 00 UTC, where the base is always known.

    Hour i lies between the elements i and i + 1 of `cumulative`. A span that reaches an end of the array without a
    value there has a NaN total.
    """
    is_known, indexes = ~np.isnan(bases), np.arange(bases.shape[1], dtype=np.int32)
    starts = np.maximum.accumulate(np.where(is_known, indexes, 0), axis=1)[:, :-1]
    stops = np.minimum.accumulate(np.where(is_known, indexes, indexes[-1])[:, ::-1], axis=1)[:, -2::-1]
    totals = np.take_along_axis(cumulative.values, stops, 1) - np.take_along_axis(bases, starts, 1)
    provisional = None
    if cumulative.provisional is not None and base_flags is not None:
        provisional = np.take_along_axis(cumulative.provisional, stops, 1) | np.take_along_axis(base_flags, starts, 1)
    return AccumulationSpans((totals / (stops - starts)).astype(np.float32), provisional, starts, stops)
