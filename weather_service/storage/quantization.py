"""Lossless integer encoding of linearly quantized values, such as those unpacked from int16.

`value = code * scale + base`. Near zero, a float32 uses many more bits for such a value than its integer code does.
The encoding is lossless because it also stores a residual: the difference between the bit patterns of the original
and the reconstructed value, which is nearly always 0.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weather_service.domain.series import FloatArray

MAX_CODE_RANGE = 2**17
MIN_DISTINCT_VALUES = 32


class LinearQuantization(NamedTuple):
    base: float
    scale: float
    codes: NDArray[np.int32]
    residuals: NDArray[np.int32]

    def decode_into(self, values: FloatArray) -> None:
        values[:] = self.codes * self.scale + self.base
        np.add(values.view(np.int32), self.residuals, out=values.view(np.int32))


def infer_quantization(values: FloatArray) -> LinearQuantization | None:
    """Infer `base` and `scale` from `values`, ignoring file metadata, so that equal values encode to equal bytes."""
    is_finite = np.isfinite(values)
    levels = np.unique(values[is_finite]).astype(np.float64)
    if len(levels) < MIN_DISTINCT_VALUES:
        return None
    gaps = np.diff(levels)
    scale = gaps.min()
    if levels[-1] - levels[0] > scale * MAX_CODE_RANGE:
        return None

    # Each estimate of `scale` is accurate enough to count the steps in the wider gaps of the next iteration.
    for max_steps in (1.5, 12, 100, MAX_CODE_RANGE):
        selected_gaps = gaps[gaps < max_steps * scale]
        scale = selected_gaps.sum() / np.rint(selected_gaps / scale).sum()

    # Weighted least squares of level against code. Floats near zero have the smallest absolute error.
    level_codes = np.rint((levels - levels[0]) / scale)
    weights = 1 / (levels**2 + (64 * scale) ** 2)
    mean_code, mean_level = (np.sum(array * weights) / weights.sum() for array in (level_codes, levels))
    code_deviations = level_codes - mean_code
    scale = np.sum(weights * code_deviations * (levels - mean_level)) / np.sum(weights * code_deviations**2)
    base = mean_level - mean_code * scale

    codes = np.rint((np.where(is_finite, values, base) - base) / scale).astype(np.int32)
    reconstructed = (codes * scale + base).astype(np.float32)
    return LinearQuantization(float(base), float(scale), codes, values.view(np.int32) - reconstructed.view(np.int32))
