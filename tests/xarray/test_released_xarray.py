"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from release_0_1 import FORMS, stored, unpickle

import tdinterop
from tdinterop.adapters.xarray import Channels, Windows, from_xarray, to_xarray
from tdinterop.testing import assert_close

FOREIGN = {"data": xr.Dataset}


def dataset(start=0):
    """Four steps from `start` on, with values that follow from the step."""
    steps = np.arange(start, start + 4)
    days = xr.date_range("0999-02-27", periods=8, calendar="360_day", use_cftime=True)
    field = (steps[:, None, None] * 10 + np.arange(6).reshape(2, 3)).astype("float32")
    data = xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), field, {"units": "K"}),
            "z": (("level", "time", "lat", "lon"), np.stack([field, -field])),
            "lsm": (("lat", "lon"), field[0] % 2 == 0, {"flags": np.array([0, 1], "i1")}),
            "word": ("time", np.array(["a", "bcd", "", "é"])[steps % 4]),
            "age": ("time", steps.astype("m8[ms]")),
            "crs": ((), np.int32(7)),
            7: ("time", steps),
        },
        {
            "time": pd.date_range("2020-01-01", periods=8, freq="6h", unit="ns")[steps],
            "lat": np.array([5, -5], "float32"),
            "lon": [0.0, 90.0, 180.0],
            "level": [850, 500],
            "day": ("time", days.to_numpy()[steps]),
            "run": "control",
        },
        {"title": "weather"},
    )
    data["t2m"].encoding = {"dtype": np.dtype("int16"), "scale_factor": 0.5}
    return data


SOURCES = {
    "dataset": dataset,
    "array": lambda start=0: dataset(start)["z"],
    "tree": lambda start=0: xr.DataTree.from_dict({"/surface": dataset(start)[["t2m", "lsm"]]}),
}


def to_store():
    return {
        **{f"xarray_{name}": from_xarray(make(), "time") for name, make in SOURCES.items()},
        "xarray_channels": Channels(from_xarray(dataset(), "time"), ["t2m", "z", "lsm"]),
        "xarray_windows": Windows(dataset(), inputs=2, targets=1),
    }


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", SOURCES)
def test_it_exports_and_joins(name, form):
    old, make = stored(f"xarray_{name}", form), SOURCES[name]
    xr.testing.assert_identical(to_xarray(old), make())
    joined = tdinterop.cat([old, from_xarray(make(4), "time")])
    xr.testing.assert_identical(to_xarray(joined[2:6]), make(2))


@pytest.mark.parametrize("form", FORMS)
def test_its_values_and_encoding(form):
    old = stored("xarray_dataset", form)
    assert old["t2m"][1].tolist() == [[10, 11, 12], [13, 14, 15]]
    assert old.spec("z").dims == ("level", "lat", "lon")
    assert to_xarray(old)["t2m"].encoding == {"dtype": np.dtype("int16"), "scale_factor": 0.5}


def test_pickled_channels():
    old, td = unpickle("xarray_channels"), from_xarray(dataset(4), "time")
    assert old.labels == ["t2m", "z[level=850]", "z[level=500]", "lsm"]
    tensor = old.stack(td)
    assert torch.equal(tensor[0, :, 0, 0], torch.tensor([40.0, 40.0, -40.0, 1.0]))
    back = to_xarray(old.unstack(tensor, like=td))
    for name in ("t2m", "z", "lsm"):
        xr.testing.assert_identical(back[name], dataset(4)[name])


def test_pickled_windows():
    old = unpickle("xarray_windows", data=dataset())
    assert old.starts.tolist() == [0, 1]
    assert old[1]["inputs", "t2m"][:, 0, 0].tolist() == [10, 20]
    fresh = Windows(dataset())
    assert_close(tdinterop.stack([old[0], fresh[1]]), tdinterop.stack([fresh[0], fresh[1]]))
