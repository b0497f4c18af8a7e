"""Windows over time: their contents, gaps, laziness and workers."""

import os
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
import zarr
from manual import ROOT, run_page
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.xarray import Windows, to_xarray


def series(times, width=2):
    values = np.arange(len(times) * width, dtype="float32").reshape(-1, width)
    return xr.Dataset({"v": (("time", "x"), values), "mask": ("x", values[0])}, {"time": times})


@pytest.mark.parametrize(("inputs", "targets", "stride"), [(2, 1, 1), (1, 3, 2), (7, 0, 1)])
def test_a_sample_is_two_slices(weather, same, inputs, targets, stride):
    data = weather(7)
    windows = Windows(data, inputs=inputs, targets=targets, stride=stride)
    starts = range(0, 8 - inputs - targets, stride)
    for start, sample in zip(starts, windows, strict=True):
        middle = start + inputs
        same(to_xarray(sample["inputs"]), data.isel(time=slice(start, middle)))
        same(to_xarray(sample["targets"]), data.isel(time=slice(middle, middle + targets)))


@pytest.mark.parametrize("rows", [[3], [1, 1], [4, 0, -1, 2]], ids=str)
def test_a_batch_is_its_samples_collated(weather, same, rows):
    windows = Windows(weather(7))
    batch, collated = windows.__getitems__(rows), tdinterop.collate([windows[i] for i in rows])
    same(to_xarray(batch), to_xarray(collated))
    assert to_xarray(batch)["inputs"]["time"].dims == ("dim_0", "time")


def test_a_batch_shares_no_memory_with_the_data():
    data = series(range(4))
    batch = Windows(data).__getitems__([0, 1])
    batch["inputs", "v"].zero_()
    batch["inputs", "mask"].zero_()
    assert data.identical(series(range(4)))
    assert batch["targets", "v"].all()
    assert Windows(data["v"])[1]["targets", "v"].tolist() == [[6, 7]]


MONTHS = pd.date_range("2019-11-01", periods=10, freq="MS")
AXES = {
    "hours": pd.date_range("2020", periods=10, freq="6h"),
    "months": MONTHS,
    "month ends": pd.date_range("2019-11-30", periods=10, freq="ME"),
    "mid-months": MONTHS + pd.to_timedelta(MONTHS.days_in_month / 2, "D"),
    "years": pd.date_range("2000", periods=10, freq="YS"),
    "noleap": xr.date_range("2020-02-25", periods=10, calendar="noleap"),
    "noleap months": xr.date_range("0001-01-01", periods=10, freq="MS", calendar="noleap"),
    "lead times": pd.timedelta_range(0, periods=10, freq="h"),
    "floats": np.arange(10, dtype="float32") * np.float32(0.1),
    "small ints": np.array(range(-120, 130, 25), "int8"),
}


@pytest.mark.parametrize("times", AXES.values(), ids=AXES)
def test_only_a_missing_step_is_a_gap(times):
    assert len(Windows(series(times), gaps="raise")) == 8
    broken = series(times).drop_isel(time=4)
    assert Windows(broken).starts.tolist() == [0, 1, 4, 5, 6]
    assert Windows(broken, stride=2).starts.tolist() == [0, 4, 6]
    assert len(Windows(broken, gaps="allow")) == 7
    with pytest.raises(ValueError, match="2 of 7 windows span a gap in 'time'"):
        Windows(broken, gaps="raise")


def test_losing_most_windows_to_gaps_is_not_silent():
    with pytest.warns(UserWarning, match="shortest step is from 0 to 1"):
        assert not len(Windows(series([0, 1, 10, 20, 30])))


def test_bad_arguments_are_refused():
    data = series(range(4))
    with pytest.raises(ValueError, match=r"no dim 'step'.*\['time', 'x'\]"):
        Windows(data, "step")
    for options in ({"inputs": 0}, {"targets": -1}, {"stride": 0}, {"gaps": "fill"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Windows(data, **options)
    for times in ([0, 2, 1], [0, 1, 1], [0, 1, np.nan], pd.to_datetime([None, "2020", "2021"])):
        with pytest.raises(ValueError, match="to increase"):
            Windows(series(times))
    with pytest.raises(TypeError, match="open_dataset"):
        Windows("archive.nc")
    with pytest.raises(IndexError, match="2 windows"):
        Windows(data)[2]
    assert (len(Windows(data, inputs=9)), len(Windows(data.drop_vars("time")))) == (0, 2)


class CountingStore(zarr.storage.WrapperStore):
    reads: list

    async def get(self, key, *args, **options):
        self.reads.append(key)
        return await super().get(key, *args, **options)


@pytest.mark.parametrize("chunks", [None, {}])
def test_a_batch_reads_its_own_chunks_once_each(tmp_path, chunks):
    series(range(100)).chunk(time=4).to_zarr(tmp_path, consolidated=False)
    CountingStore.reads = reads = []
    store = CountingStore(zarr.storage.LocalStore(tmp_path, read_only=True))
    windows = Windows(xr.open_zarr(store, chunks=chunks, consolidated=False))
    assert not [key for key in reads if key.startswith("v/c")]
    reads.clear()
    windows.__getitems__([41, 0, 1, 42])
    assert sorted(reads) == ["v/c/0/0", "v/c/10/0", "v/c/11/0"]


@pytest.mark.parametrize(
    ("form", "chunks", "start"),
    [
        ("NETCDF4", None, None),
        ("NETCDF3_CLASSIC", None, None),
        ("NETCDF4", {"time": 8}, None),
        ("zarr", None, None),
        ("zarr", {}, None),
        ("NETCDF4", None, "spawn"),
    ],
)
def test_workers_read_the_right_steps_of_an_open_file(tmp_path, form, chunks, start):
    data, path = series(np.arange(120.0), width=4096), tmp_path / "archive"
    if form == "zarr":
        data.chunk(time=8).to_zarr(path, consolidated=False)
        opened = xr.open_zarr(path, chunks=chunks, consolidated=False)
    else:
        data.to_netcdf(path, format=form, engine="netcdf4")
        opened = xr.open_dataset(path, chunks=chunks, engine="netcdf4")
    windows = Windows(opened)
    windows[0]  # The file is open, and dask's threads are running, when the workers start.
    assert len(pickle.dumps(windows)) < data.nbytes / 10
    options = {"num_workers": 1 if start else 2, "multiprocessing_context": start, "timeout": 120}
    loader = DataLoader(windows, 16, shuffle=True, generator=torch.manual_seed(0), **options)
    batch = torch.cat(list(loader))
    assert sorted(batch["inputs", "time"][:, 0].tolist()) == list(range(118))
    for part in batch.values():
        assert torch.equal(part["v"], torch.tensor(data["v"].to_numpy())[part["time"].long()])


@pytest.mark.skipif(sys.platform != "linux", reason="finds the open file in /proc")
def test_a_forked_worker_does_not_move_its_parents_place_in_the_file(tmp_path):
    """Processes that shared it would now and then read each other's bytes."""
    path = tmp_path / "archive.nc"
    series(np.arange(20.0), 8192).to_netcdf(path, format="NETCDF3_CLASSIC", engine="netcdf4")
    windows = Windows(xr.open_dataset(path, engine="netcdf4"))
    windows[0]
    (file,) = [int(fd.name) for fd in Path("/proc/self/fd").iterdir() if fd.resolve() == path]
    place = os.lseek(file, 0, os.SEEK_CUR)
    assert len(list(DataLoader(windows, 9, num_workers=1, multiprocessing_context="fork"))) == 2
    assert os.lseek(file, 0, os.SEEK_CUR) == place


def test_the_forecaster_learns_and_writes_the_right_times_and_units(tmp_path, monkeypatch):
    example = runpy.run_path(str(ROOT / "examples" / "forecast.py"))
    monkeypatch.setattr(sys, "argv", ["forecast.py", "--out", str(tmp_path / "forecast.nc")])
    example["main"]()
    example["make_archive"](tmp_path / "truth.nc")
    forecast, archive = (xr.load_dataset(tmp_path / name) for name in ("forecast.nc", "truth.nc"))
    truth, last = archive.isel(time=slice(94, None)), archive.isel(time=slice(93, -1))
    xr.testing.assert_identical(forecast.coords.to_dataset(), truth.coords.to_dataset())
    for name, units in [("t2m", "K"), ("wind", "m s-1")]:
        assert (forecast[name].dims, forecast[name].units) == (truth[name].dims, units)
        error, standing_still = (
            abs(d[name].data - truth[name].data).mean() for d in (forecast, last)
        )
        assert error < standing_still / 3


def test_the_weather_guide_runs(tmp_path):
    assert run_page(ROOT / "docs/guides/weather.md", tmp_path) == []
