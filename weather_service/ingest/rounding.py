"""The rounding applied by `--precision compact`."""

from dataclasses import dataclass

import numpy as np

from weather_service.domain.measures import MOSTLY_ZERO_MEASURES, Measure, MeasureKind
from weather_service.domain.series import FloatArray

STEP_DIVISORS = (1024, 256, 64, 16, 4, 1)
MIN_STEP_COUNT = 512
MIN_STEP_COUNT_MOSTLY_ZERO = 4096
MAX_ROUNDED_MULTIPLE = 2**22  # from this multiple of the step on, float32 is about as coarse as the step


@dataclass(frozen=True)
class Rounding:
    step: float
    min_step_count: int = 0
    """A block whose largest magnitude is under `min_step_count * step` uses a finer step.

    Otherwise the total of a month with little precipitation would have a large relative error.
    """

    def round_blocks(self, blocks: FloatArray) -> tuple[FloatArray, list[float]]:
        """Round `blocks`, which has a row per block. Return the rounded values and the step of each row.

        Values are rounded to every finer step before a coarser one, so the result is the same whether a month is
        loaded at once or day by day.
        """
        finest, *coarser = [self.step / divisor for divisor in STEP_DIVISORS] if self.min_step_count else [self.step]
        blocks, steps = _round_to_step(blocks, finest), np.full(len(blocks), finest)
        for step in coarser:
            is_large = np.fmax.reduce(np.abs(blocks), axis=1) >= self.min_step_count * np.float32(step)
            blocks[is_large], steps[is_large] = _round_to_step(blocks[is_large], step), step
        return blocks, steps.tolist()


def get_rounding(measure: Measure) -> Rounding | None:
    if measure.compact_step is None:
        return None
    if measure.kind not in (MeasureKind.ACCUMULATION, MeasureKind.MEAN):
        return Rounding(measure.compact_step)
    min_step_count = MIN_STEP_COUNT_MOSTLY_ZERO if measure.name in MOSTLY_ZERO_MEASURES else MIN_STEP_COUNT
    return Rounding(measure.compact_step, min_step_count)


def _round_to_step(values: FloatArray, step: float) -> FloatArray:
    """Round values under MAX_ROUNDED_MULTIPLE steps, with the same float32 arithmetic that pcodec inverts."""
    step32 = np.float32(step)
    with np.errstate(over="ignore", invalid="ignore"):
        multiples = np.rint(values / step32)
        rounded = multiples * step32 + np.float32(0)  # adding 0 converts -0.0 to 0.0
        return np.where(np.abs(multiples) < MAX_ROUNDED_MULTIPLE, rounded, values)
