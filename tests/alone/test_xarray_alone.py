"""The xarray adapter with nothing but its extra."""

import importlib.util

import numpy as np
import xarray as xr

from tdinterop.adapters.xarray import Channels, Windows, from_xarray, to_xarray


def test_a_dataset_comes_back_without_any_store_or_calendar_library():
    assert not any(map(importlib.util.find_spec, ["cftime", "dask", "zarr", "netCDF4"]))
    data = xr.Dataset(
        {"t": (("lat", "time"), np.arange(8.0).reshape(2, 4), {"units": "K"})},
        {"time": xr.date_range("2020", periods=4), "lat": [5, -5], "name": ("time", list("abcd"))},
    )
    order = [3, 0, 1]
    xr.testing.assert_identical(to_xarray(from_xarray(data, "time")[order]), data.isel(time=order))

    targets = Windows(data)[1]["targets"]
    channels = Channels(targets, ["t"], keep=["lat"])
    back = channels.unstack(channels.stack(targets), like=targets)
    xr.testing.assert_identical(to_xarray(back), data.isel(time=[3]))
