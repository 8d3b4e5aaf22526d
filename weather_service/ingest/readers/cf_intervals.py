"""Establishes from CF metadata which interval a variable's values describe, and how it accumulates.

Only an instant, the hour before the timestamp, or ERA5-Land's total since 00 UTC can be loaded. Data that is
sub-sampled from an hourly product has the same time axis as its multi-hour statistics, so the metadata must decide.
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from weather_service.domain.measures import MeasureKind, find_definition
from weather_service.ingest.readers import intervals
from weather_service.ingest.readers.cf_arrays import CfArray, CfFile
from weather_service.ingest.readers.cf_time import ERA5_FORECAST_START_HOURS, TimeAxis
from weather_service.ingest.readers.source import Source

MONTHLY_STEP_TYPES = ("avgua", "avgad", "avgid", "avgas", "avgia", "avgfc", "avgd")
HOURLY_STEP_TYPES = ("instant", "accum", "max", "min")
HOURS_BY_FREQUENCY = {"day": intervals.HOURS_PER_DAY, "mon": intervals.MIN_HOURS_PER_MONTH}
ERA5_STEP_DEGREES, LAND_STEP_DEGREES = 0.25, 0.1
STEP_TOLERANCE_DEGREES = 0.005

_CELL_METHOD_PATTERN = re.compile(r"\b(?:valid_)?time\d?: +(?:\w+: +)*(\w+)")
_STREAM_PATTERN = re.compile(r"""stream["']?\s*[:=]\s*\[?["']?(\w+)""")
_CDO_STATISTIC_PATTERN = re.compile(
    r"\bcdo (?:.*[ -])?((y?day|y?mon|year|y?seas|tim|timsel|run|[yd]hour|ydrun)"
    r"(?:sum|cumsum|mean|avg|max|min|std1?|var1?|range|pctl|median))[ ,]"
)
_CDO_TRANSFORM_PATTERN = re.compile(
    r"\bcdo (?:.*[ -])?((?:fld|zon|mer)(?:sum|mean|avg|max|min)|shifttime|intn?time)[ ,]"
)
_CDO_SCALING_PATTERN = re.compile(r"\bcdo (?:.*[ -])?((?:mul|div)c,\S{1,20})")
_ORIGINAL_EPOCH_PATTERN = re.compile(r"since +19[07]0-0?1-0?1\b")


def _has_cfgrib_attributes(array: CfArray) -> bool:
    return "GRIB_paramId" in array.attributes or "GRIB_cfVarName" in array.attributes  # cdo drops the former


@dataclass(frozen=True, eq=False)
class IntervalEvidence:
    source: Source
    file: CfFile
    axis: TimeAxis
    grid_step: float | None
    """In degrees. It is None for a single point."""

    def find_aggregation(self, array: CfArray, kind: MeasureKind) -> str | None:
        """Return a label if the values of `array` are statistics of several hours, or are otherwise transformed."""
        if label := self._find_declared_aggregation(array, kind) or self._find_cdo_transform(kind):
            return label
        method = match[1] if (match := _CELL_METHOD_PATTERN.search(array.get_attribute("cell_methods"))) else None
        if self.axis.bounds is not None and self._max_bounds_hours > 0:
            return self._find_aggregation_in_bounds(method, kind)
        return None if self.axis.min_spacing == 1 else self._find_aggregation_in_spacing(array, method, kind)

    def find_convention(self, name: str) -> bool | None:
        """Return whether the accumulation `name` is cumulative since 00 UTC, if the source shows its product."""
        if self._has_cumulative_bounds:
            return True
        if self._max_bounds_hours == 1 or "1hour" in name.lower() or self.axis.first_provisional_hour is not None:
            return False
        if self.source.options.cumulative is not None:
            return None
        if len(self.axis.step_hours) > 1:
            return self._find_forecast_convention(name)

        # On another grid, the file may combine ERA5-Land with measures that are interpolated from ERA5.
        is_era5 = self._has_era5_only_measure and (self.grid_step or 0) > LAND_STEP_DEGREES + STEP_TOLERANCE_DEGREES
        return False if is_era5 else None

    def find_probable_convention(self, array: CfArray) -> bool | None:
        """Return the convention of the product that an unprocessed download with this grid and these measures is."""
        if not self._is_download(array):
            return None
        if self._has_grid_step(LAND_STEP_DEGREES):
            return True if _has_cfgrib_attributes(array) or self.axis.min_spacing != 1 else None
        return False if self._has_grid_step(ERA5_STEP_DEGREES) or self._has_era5_only_measure else None

    def _find_declared_aggregation(self, array: CfArray, kind: MeasureKind) -> str | None:
        if array.get_attribute("GRIB_stepType") in MONTHLY_STEP_TYPES:
            return intervals.MONTHLY_MEANS
        if self._find_streams(array) & intervals.MONTHLY_STREAMS:
            return intervals.MONTHLY_MEANS
        if hour_count := HOURS_BY_FREQUENCY.get(self.file.get_attribute("frequency")):
            return intervals.format_interval(hour_count, kind)
        if match := _CDO_STATISTIC_PATTERN.search(self.file.get_attribute("history")):
            labels = {"day": intervals.DAILY_VALUES, "mon": intervals.MONTHLY_MEANS}
            return f"{labels.get(match[2], 'statistics over time')} (from cdo {match[1]})"
        if any("time_shift" in coordinate.attributes for coordinate in self.file.arrays.values()):
            return intervals.DAILY_VALUES  # the daily statistics of the Climate Data Store
        if re.search(r"\bover (days|years)", array.get_attribute("cell_methods")):
            return "a climatology"
        return intervals.find_interval_in_name(array.get_attribute("long_name"), kind)

    def _find_cdo_transform(self, kind: MeasureKind) -> str | None:
        """These operators keep the unit and the name. A scaled accumulation may also stay in range."""
        history = self.file.get_attribute("history")
        match = _CDO_TRANSFORM_PATTERN.search(history)
        if not match and kind is MeasureKind.ACCUMULATION:
            match = _CDO_SCALING_PATTERN.search(history)
        return f"values or times that cdo {match[1]} has changed" if match else None

    def _find_aggregation_in_bounds(self, method: str | None, kind: MeasureKind) -> str | None:
        if method == "point" or self._max_bounds_hours <= 1:
            return None
        if self._has_cumulative_bounds and (kind is MeasureKind.ACCUMULATION or method is None):
            return None
        return intervals.format_interval(self._max_bounds_hours, kind)

    def _find_aggregation_in_spacing(self, array: CfArray, method: str | None, kind: MeasureKind) -> str | None:
        spacing, units = self.axis.min_spacing, self.axis.units
        label = intervals.format_interval(spacing, kind) if spacing else "a statistic over time"
        step_type = array.get_attribute("GRIB_stepType")
        if method not in (None, "point") or (step_type not in ("", "instant") and not kind.covers_preceding_hour):
            return label
        if spacing and spacing % intervals.HOURS_PER_DAY == 0 and re.match("days? ", units):
            return label
        if self._is_download(array) and not _ORIGINAL_EPOCH_PATTERN.search(units):
            # Resampling in xarray keeps the attributes but creates a new axis. Selecting times keeps the axis's units.
            return f"{label} (its time axis was rebuilt in {units[:60]!r}, as resampling does)"
        if kind is MeasureKind.ACCUMULATION and self._may_be_coarsened(array):
            return f"{label}, as inferred from its timestamps (if each value covers one hour, specify --amounts)"
        if step_type in HOURLY_STEP_TYPES or self._find_streams(array) & intervals.HOURLY_STREAMS:
            return None
        label_by_spacing = intervals.find_interval_in_spacing(self.source, self.axis.hours)

        # The legacy layout has no attribute for monthly means, but it has no daily statistics.
        return None if label_by_spacing == intervals.DAILY_VALUES and self._is_download(array) else label_by_spacing

    def _may_be_coarsened(self, array: CfArray) -> bool:
        """xarray's `coarsen` keeps all attributes, and dates each window from 00 UTC at its middle or its last hour.

        It drops the packing and `expver`, so a file that has either is a selection of published values.
        """
        spacing = self.axis.min_spacing
        if not spacing or spacing >= intervals.MIN_HOURS_PER_LOCAL_DAY or self.source.options.cumulative is not None:
            return False
        if "scale_factor" in array.attributes or "expver" in self.file.arrays:
            return False
        return set((self.axis.hours % spacing).tolist()) in ({(spacing - 1) / 2}, {spacing - 1})

    def _find_forecast_convention(self, name: str) -> bool:
        if self.axis.reference_hours_of_day <= ERA5_FORECAST_START_HOURS:
            return False
        if self.axis.reference_hours_of_day == {0} and self.axis.step_hours[-1] <= intervals.HOURS_PER_DAY:
            return True
        raise self.source.make_error(
            f"has {name} from forecasts that are not those of ERA5 or ERA5-Land, so it may be the total since each"
            " forecast's start: if every value covers one hour, specify --amounts hourly"
        )

    def _find_streams(self, array: CfArray) -> set[str]:
        streams = {array.get_attribute("GRIB_stream"), array.get_attribute("GRIB_marsStream")}
        return streams.union(_STREAM_PATTERN.findall(self.file.get_attribute("history")))

    def _is_download(self, array: CfArray) -> bool:
        """Return whether `array` has the attributes that the Climate Data Store's converters write."""
        return _has_cfgrib_attributes(array) or "grib_to_netcdf" in self.file.get_attribute("history")

    def _has_grid_step(self, degrees: float) -> bool:
        return self.grid_step is not None and abs(self.grid_step - degrees) <= STEP_TOLERANCE_DEGREES

    @cached_property
    def _has_era5_only_measure(self) -> bool:
        return any(
            definition.products == {"era5"} for definition in filter(None, map(find_definition, self.file.arrays))
        )

    @cached_property
    def _max_bounds_hours(self) -> float:
        bounds = self.axis.bounds
        return 0 if bounds is None else round(float(np.nan_to_num(np.diff(bounds)).max()) / 3600, 2)

    @cached_property
    def _has_cumulative_bounds(self) -> bool:
        """Whether each interval runs from 00 UTC to its timestamp. Daily sums also can, but all have one length."""
        if self.axis.bounds is None:
            return False
        starts, ends = np.rint(self.axis.bounds / 3600).T
        expected_starts = (self.axis.hours - 1) // intervals.HOURS_PER_DAY * intervals.HOURS_PER_DAY
        is_since_midnight = np.array_equal(starts, expected_starts) and np.array_equal(ends, self.axis.hours)
        return is_since_midnight and bool(np.ptp(ends - starts))
