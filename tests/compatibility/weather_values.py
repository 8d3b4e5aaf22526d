"""Hourly values for February 2019 that v1-extended and the golden blocks store. Do not change them."""

import numpy as np

HOURS = np.arange(28 * 24)

# Stored in block format 1 (float32), with one missing hour.
TEMPERATURE = np.where(HOURS == 5, np.nan, 270 + HOURS // 24 / 4).astype(np.float32)

# Stored in block format 2 (linear quantization): code * scale + base, as if unpacked from int16.
WIND = ((HOURS**3 * 7919 % 65521 % 509 - 254) * 0.0123456789 + 0.00456789).astype(np.float32)

# An accumulation that is cumulative since 00 UTC: 1/1024 m per hour, and the 00 UTC value is the previous day's total.
HOURLY_RAIN = 1 / 1024
CUMULATIVE_RAIN = (((HOURS - 1) % 24 + 1) * HOURLY_RAIN).astype(np.float32)

# Not aligned to a byte of the provisional bitmap, so the bit order matters.
PROVISIONAL = HOURS >= 27 * 24 + 3
