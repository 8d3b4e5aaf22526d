"""Computes reference values with xclim, in its own environment. Reads and writes JSON on stdin and stdout."""

import json
import sys

import pandas as pd
import xarray as xr
from xclim import compute
from xclim.core.calendar import climatological_mean_doy, percentile_doy


def resample_days(hours, function, unit):
    """A day is NaN if any of its hours is."""
    groups = hours.resample("D")
    days = groups.agg(function).where(groups.count() == groups.size()).tz_localize(None)
    return xr.DataArray(days.to_numpy(), {"time": days.index.to_numpy()}, attrs={"units": unit})


def compute_indices(frame):
    minimum, maximum, mean = (resample_days(frame["t"], function, "K") for function in ("min", "max", "mean"))
    rain = resample_days(frame["tp"] * 1000, "sum", "mm/d")
    return {
        "mean_daily_maximum": compute.tx_mean(maximum, freq="MS"),
        "frost_days": compute.frost_days(minimum, "0 degC", freq="MS"),
        "summer_days": compute.tx_days_above(maximum, "20 degC", freq="MS"),
        "wet_days": compute.wetdays(rain, "1 mm/d", freq="MS", op=">"),
        "heating_degree_days": compute.heating_degree_days(mean, "17 degC", freq="MS"),
        "cooling_degree_days": compute.cooling_degree_days(mean, "18 degC", freq="MS"),
    }


def compute_normals(frame):
    days = resample_days(frame["t"], "mean", "K")
    percentiles = percentile_doy(days, window=1, per=[10, 90], alpha=1, beta=1)
    return {
        "mean": climatological_mean_doy(days, window=1)[0],
        "p10": percentiles.sel(percentiles=10),
        "p90": percentiles.sel(percentiles=90),
    }


if __name__ == "__main__":
    request = json.load(sys.stdin)
    frame = pd.DataFrame(request["hours"], dtype=float)
    frame.index = pd.date_range(request["first_hour"], periods=len(frame), freq="h", tz="UTC")
    frame = frame.tz_convert(request["time_zone"])[request["start_date"] : request["end_date"]]
    results = {"indices": compute_indices, "normals": compute_normals}[sys.argv[1]](frame)
    json.dump({name: values.to_numpy().tolist() for name, values in results.items()}, sys.stdout)
