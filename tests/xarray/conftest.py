"""Data with every kind of variable, and a comparison that is stricter than `identical`."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr


def build(steps=3, seed=0):
    """By default time is as long as lat and level, so that no dim can be told by its length."""
    rng = np.random.default_rng(seed)
    days = xr.date_range("0999-02-27", periods=2 * steps, calendar="360_day", use_cftime=True)
    times = pd.date_range("2020-01-01", periods=steps, freq="6h", unit="ns")
    words = np.array(["a", "bcd", "", "é"])[rng.integers(4, size=(steps, 2))]
    data = xr.Dataset(
        {
            "t2m": (("time", "lat", "lon"), rng.random((steps, 3, 4), "float32"), {"units": "K"}),
            "z": (("lon", "level", "time", "lat"), rng.random((4, 3, steps, 3)), {"units": "m"}),
            "lsm": (("lat", "lon"), rng.random((3, 4)) > 0.5, {"flags": np.array([0, 1], "i1")}),
            "big": (("time", "lon"), rng.integers(99, size=(steps, 4)).astype(">i4")),
            "reversed": (("lat", "time"), rng.random((3, steps))[::-1, ::-1]),
            "holes": ("time", np.where(rng.random(steps) > 0.5, np.nan, 1j)),
            "count": ("time", rng.integers(2**16, size=steps).astype("uint16")),
            "words": (("time", "side"), words),
            "notes": ("time", np.array([f"n{i}" for i in range(steps)], object)),
            "raw": ("lon", np.array([b"a", b"bc", b"", b"d"])),
            "bounds": (("time", "side"), days.to_numpy().reshape(steps, 2)),
            "seen": ("time", np.where(np.arange(steps) == 1, np.datetime64("NaT"), times)),
            "age": ("time", np.arange(steps).astype("m8[ms]")),
            "crs": ((), np.int32(7), {"radius": np.float64(6371229)}),
            7: ("time", np.arange(steps)),
        },
        {
            "time": ("time", times, {"axis": "T"}),
            "lat": np.array([5, 0, -5], "float32"),
            "lon": np.arange(4) * 90.0,
            "level": [850, 500, 200],
            "side": ["start", "end"],
            "area": (("lon", "lat"), rng.random((4, 3))),
            "day": ("time", days[:steps].to_numpy()),
            "run": "control",
            "issued": np.datetime64("1500-01-01", "s"),
        },
        {"title": "every kind", "history": ["made", 1]},
    )
    data["t2m"].encoding = {"dtype": np.dtype("int16"), "scale_factor": np.float32(0.01)}
    data["notes"].encoding = {"dtype": str}
    data.encoding = {"unlimited_dims": {"time"}}
    return data


def compare(ours, theirs):
    assert type(ours) is type(theirs)
    xr.testing.assert_identical(ours, theirs)
    if isinstance(ours, xr.DataTree):
        for path, node in theirs.subtree_with_keys:
            compare(ours[path].to_dataset(inherit=False), node.to_dataset(inherit=False))
        return
    assert {n: type(i) for n, i in ours.xindexes.items()} == {
        n: type(i) for n, i in theirs.xindexes.items()
    }
    np.testing.assert_equal(ours.encoding, theirs.encoding)
    if isinstance(ours, xr.DataArray):
        ours, theirs = ours.to_dataset(name="values"), theirs.to_dataset(name="values")
    for name, variable in theirs.variables.items():
        mine = ours.variables[name]
        assert (name, mine.dims, mine.dtype) == (name, variable.dims, variable.dtype)
        np.testing.assert_equal(mine.encoding, variable.encoding)


@pytest.fixture(scope="session")
def weather():
    return build


@pytest.fixture(scope="session")
def same():
    return compare
