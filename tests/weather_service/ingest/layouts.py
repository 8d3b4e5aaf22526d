"""Writers of small files as post-processing tools and ERA5's mirrors write them. Hours count from FIRST_DAY, 00 UTC."""

import netCDF4
import numpy as np
import zarr

FIRST_DAY = "2024-03-01"
POINT = 50, 10
HOURS = np.arange(97)
HOURS_SINCE_1900 = int((np.datetime64(FIRST_DAY, "h") - np.datetime64("1900-01-01T00")).astype(int))
TIME_UNITS = {"units": "hours since 1900-01-01 00:00:00"}
UNITS = {"t2m": "K", "kx": "K", "tp": "m", "cp": "m", "msl": "Pa", "mxtpr": "kg m**-2 s**-1", "ewss": "N m**-2 s"}


def compute_kelvin(hours):
    """Every UTC day has a mean of 291.5 K."""
    return 280.0 + np.asarray(hours) % 24


def compute_rain(hours):
    """In m. FIRST_DAY has a total of 6.9 mm."""
    return np.asarray(hours) % 7 * 1e-4


def expand_to_grid(values):
    return np.broadcast_to(np.asarray(values, "f4")[..., None, None], (*np.shape(values), 2, 2))


def write_axes(path, axes, variables, *, grid_step=0.25, grid_names=("latitude", "longitude"), file_format="NETCDF4"):
    """`axes` and `variables` map each name to its values and its attributes. Every cell has the same values."""
    grid = ([POINT[0], POINT[0] - grid_step], {}), ([POINT[1], POINT[1] + grid_step], {})
    axes = axes | dict(zip(grid_names, grid, strict=True))
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        for index, (name, (values, attributes)) in enumerate(axes.items()):
            file.createDimension(name, len(values) if index else None)
            file.createVariable(name, "f8", (name,)).setncatts(attributes)
            file[name][:] = values
        for name, (values, attributes) in variables.items():
            file.createVariable(name, "f4", tuple(axes)).setncatts({"units": UNITS.get(name, "")} | attributes)
            file[name][:] = expand_to_grid(values)
    return path


def write_series(path, hours, values_by_name, *, bounds=None, attributes=None, history=None, time=None, **options):
    """`attributes` are those of every variable, and `time` those of the time axis."""
    offset = 0 if time and "units" in time else HOURS_SINCE_1900
    variables = {
        name: (np.broadcast_to(values, len(hours)), attributes or {}) for name, values in values_by_name.items()
    }
    write_axes(path, {"time": (offset + np.asarray(hours), TIME_UNITS | (time or {}))}, variables, **options)
    with netCDF4.Dataset(path, "a") as file:
        file.history = history or ""
        if bounds is not None:
            file.createDimension("bnds", 2)
            file.createVariable("time_bnds", "f8", ("time", "bnds"))[:] = offset + np.asarray(bounds)
            file["time"].bounds = "time_bnds"
    return path


def write_forecasts(
    path, name, compute_values, *, starts=range(-6, 90, 12), steps=range(1, 13), names=("time", "step"), **attributes
):
    """`compute_values` takes the start and the step of each value, in hours."""
    starts, steps = np.array(starts), np.array(steps)
    axes = {names[0]: (HOURS_SINCE_1900 + starts, TIME_UNITS), names[1]: (steps, {"units": "hours"})}
    return write_axes(path, axes, {name: (compute_values(*np.meshgrid(starts, steps, indexing="ij")), attributes)})


def write_arco(path, variables, *, first_hour=0, hour_count=None, **attributes):
    """Write Zarr 2 with a chunk per hour. `variables` maps a name to its `short_name` and values from `first_hour`."""
    group = zarr.open_group(path, mode="w", zarr_format=2, attributes=attributes)
    first_index = 0 if hour_count else HOURS_SINCE_1900 + first_hour
    times = HOURS_SINCE_1900 + first_hour + np.arange(hour_count) if hour_count else np.arange(1_323_648)
    for name, values in {"time": times, "level": [500, 850], "latitude": [50, 49.75], "longitude": [10, 10.25]}.items():
        axis_attributes = {"_ARRAY_DIMENSIONS": [name]} | (TIME_UNITS if name == "time" else {})
        group.create_array(name, data=np.array(values), fill_value=None, attributes=axis_attributes)
    for name, (short_name, values) in variables.items():
        fields = expand_to_grid(values)
        dimensions = ["time", *["level"] * (fields.ndim - 3), "latitude", "longitude"]
        array = group.create_array(
            name,
            shape=(len(times), *fields.shape[1:]),
            chunks=(1, *fields.shape[1:]),
            dtype="f4",
            fill_value=np.nan,
            attributes={"_ARRAY_DIMENSIONS": dimensions, "short_name": short_name, "units": UNITS.get(short_name, "K")},
        )
        array[first_index : first_index + len(fields)] = fields
    zarr.consolidate_metadata(path)
    return path
