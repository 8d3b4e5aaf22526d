"""Writers of small test files in each format, with the layouts of the Climate Data Store."""

import eccodes
import netCDF4
import numpy as np

DIMENSIONS = ("valid_time", "latitude", "longitude")
HOUR = np.timedelta64(1, "h")
UNITS = {"t2m": "K", "d2m": "K", "tp": "m", "u10": "m s**-1", "sshf": "J m**-2"}


def make_timestamps(start, count):
    return np.datetime64(start, "h") + np.arange(count) * HOUR


def make_temperatures(hour_count, row_count, column_count, seed=0):
    """Return multiples of 1/512 K, which 16-bit GRIB packing represents exactly."""
    noise = np.random.default_rng(seed).normal(0, 0.5, (hour_count, row_count, column_count))
    kelvin = 283 - 4 * np.cos(np.arange(hour_count)[:, None, None] * np.pi / 12) + noise
    return (np.round(kelvin * 512) / 512).astype("f4")


def add_axis(file, name, values, units=None):
    values = np.asarray(values)
    file.createDimension(name, len(values))
    axis = file.createVariable(name, values.dtype, (name,))
    axis[:] = values
    if units:
        axis.units = units


def add_axes(file, latitudes, longitudes, times):
    add_axis(file, "valid_time", times.astype("M8[s]").astype("i8"), "seconds since 1970-01-01")
    add_axis(file, "latitude", np.array(latitudes, "f8"), "degrees_north")
    add_axis(file, "longitude", np.array(longitudes, "f8"), "degrees_east")


def write_netcdf(path, latitudes, longitudes, times, *, expver=None, chunks=None, order=(0, 1, 2), **variables):
    """Write the current layout. `times` is an array of timestamps, or the first hour as a string."""
    times = make_timestamps(times, len(next(iter(variables.values())))) if isinstance(times, str) else times
    with netCDF4.Dataset(path, "w") as file:
        add_axes(file, latitudes, longitudes, times)
        if expver is not None:
            file.createVariable("expver", str, ("valid_time",))[:] = np.broadcast_to(expver, len(times)).astype(object)
        for name, values in variables.items():
            dimensions = [DIMENSIONS[axis] for axis in order]
            variable = file.createVariable(
                name, "f4", dimensions, zlib=bool(chunks), chunksizes=chunks, fill_value=np.nan
            )
            variable[:], variable.units = np.transpose(values, order), UNITS.get(name, "")
    return path


def write_legacy_netcdf(path, latitudes, longitudes, start, values, scale, offset):
    """Write t2m as int16 and return the values that netCDF4 reads back. The second of four axes is expver."""
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as file:
        add_axis(file, "longitude", np.array(longitudes, "f4"))
        add_axis(file, "latitude", np.array(latitudes, "f4"))
        hours = make_timestamps(start, len(values)) - np.datetime64("1900-01-01T00")
        add_axis(file, "time", hours.astype("i4"), "hours since 1900-01-01 00:00:00.0")
        expver_dimensions = ("expver",) * (values.ndim == 4)
        if expver_dimensions:
            add_axis(file, "expver", np.array([1, 5], "i4"))
        variable = file.createVariable(
            "t2m", "i2", ("time", *expver_dimensions, "latitude", "longitude"), fill_value=-32767
        )
        variable.setncatts({"scale_factor": float(scale), "add_offset": float(offset), "units": "K"})
        variable[:] = np.ma.array(np.nan_to_num(values, nan=offset), mask=np.isnan(values))
        return variable[:].astype("f4").filled(np.nan)


def encode_grib_message(latitudes, longitudes, time, field, *, edition=1, parameter=167, step=0, **keys):
    """Return one GRIB message. `time` is the valid time of `field`."""
    reference_time = (np.datetime64(time, "h") - step * HOUR).item()
    message = eccodes.codes_grib_new_from_samples(f"regular_ll_sfc_grib{edition}")
    settings = {
        "setLocalDefinition": 1,
        "marsClass": "ea",
        "marsStream": "oper",
        "paramId": parameter,
        "dataDate": int(f"{reference_time:%Y%m%d}"),
        "dataTime": reference_time.hour * 100,
        "step": step,
        "Ni": len(longitudes),
        "Nj": len(latitudes),
        "jScansPositively": int(latitudes[-1] > latitudes[0]),
        "bitsPerValue": 16,
        "bitmapPresent": int(np.isnan(field).any()),
    }
    for axis, axis_letter, degrees in (("latitude", "j", latitudes), ("longitude", "i", longitudes)):
        settings[f"{axis}OfFirstGridPointInDegrees"] = float(degrees[0])
        settings[f"{axis}OfLastGridPointInDegrees"] = float(degrees[-1])
        settings[f"{axis_letter}DirectionIncrementInDegrees"] = float(abs(degrees[1] - degrees[0]))
    for key, value in (settings | keys).items():
        eccodes.codes_set(message, key, value)
    eccodes.codes_set(message, "missingValue", -1e9)
    eccodes.codes_set_values(message, np.nan_to_num(np.ravel(field).astype("f8"), nan=-1e9))
    data = eccodes.codes_get_message(message)
    eccodes.codes_release(message)
    return data


def write_grib(path, latitudes, longitudes, start, values, **keys):
    """Append one message per hour to `path`."""
    with open(path, "ab") as file:
        for time, field in zip(make_timestamps(start, len(values)), values, strict=True):
            file.write(encode_grib_message(latitudes, longitudes, time, field, **keys))
    return path
