"""Weather fields into a container, and shuffled windows of them from a zarr store."""

import functools
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import torch
import xarray as xr
from harness import Case, Figure

from tdinterop.adapters.xarray import Windows, from_xarray

STEPS, BATCH, LAT, LON = 256, 32, 32, 64


def fields(steps):
    rng = np.random.default_rng(0)
    variables = {
        "t2m": (("time", "lat", "lon"), rng.random((steps, LAT, LON), "float32")),
        "msl": (("time", "lat", "lon"), rng.random((steps, LAT, LON), "float32")),
        "z": (("level", "time", "lat", "lon"), rng.random((3, steps, LAT, LON), "float32")),
        "lsm": (("lat", "lon"), rng.random((LAT, LON), "float32")),
    }
    coords = {"time": xr.date_range("2000", periods=steps, freq="6h"), "level": [850, 500, 250]}
    return xr.Dataset(variables, coords | {"lat": np.arange(LAT), "lon": np.arange(LON)})


def by_hand(data):
    return {
        name: torch.from_numpy(
            variable.transpose("time", ..., missing_dims="ignore").to_numpy().copy()
        )
        for name, variable in data.data_vars.variables.items()
    }


def same_tensors(td, tensors):
    assert all(torch.equal(td[name], tensor) for name, tensor in tensors.items())


def store(folder, steps):
    """A chunk holds 8 steps."""
    path, data = Path(folder, f"{steps}.zarr"), fields(steps)
    data.chunk(time=8).to_zarr(path, consolidated=False)
    return path


def one_isel_a_sample(data, starts):
    data = data.drop_vars("lsm")  # Static, so that nobody would read it for each sample.
    samples = [by_hand(data.isel(time=slice(start, start + 3)).compute()) for start in starts]
    return {name: torch.stack([sample[name] for sample in samples]) for name in samples[0]}


def same_windows(batch, tensors):
    same_tensors(torch.cat([batch["inputs"], batch["targets"]], 1), tensors)


def shuffled(count):
    return np.random.default_rng(0).permutation(count)[:BATCH].tolist()


def peak_bytes(path):
    """Of opening the store and reading 4 batches. tracemalloc sees NumPy's arrays, not torch's."""
    tracemalloc.start()
    windows = Windows(xr.open_zarr(path, chunks=None, consolidated=False))
    for rows in np.random.default_rng(0).permutation(len(windows))[: 4 * BATCH].reshape(4, -1):
        windows.__getitems__(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def conversions():
    for steps in (STEPS, 10 * STEPS):
        data = fields(steps)
        yield Case(
            f"from_xarray, {data.nbytes / 2**20:.0f} MiB",
            lambda data=data: from_xarray(data, "time"),
            {"by hand": lambda data=data: by_hand(data)},
            {"by hand": 1.5},
            same_tensors,
        )

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Zarr")
        short, long = store(folder, STEPS), store(folder, 10 * STEPS)
        plain, dask = (xr.open_zarr(short, chunks=c, consolidated=False) for c in (None, {}))
        rows = shuffled(STEPS - 2)
        on_plain = {"isel a sample": lambda: one_isel_a_sample(plain, rows)}
        on_dask = {"isel a sample, dask": lambda: one_isel_a_sample(dask, rows)}
        for name, lazy, others in [("zarr", plain, on_dask | on_plain), ("dask", dask, on_dask)]:
            ours = functools.partial(Windows(lazy).__getitems__, rows)
            targets = dict.fromkeys(others, 1 / 3)
            yield Case(f"{BATCH} windows of {name}", ours, others, targets, same_windows, rounds=3)
        small, large = peak_bytes(short), peak_bytes(long)
        yield Figure("Windows, peak memory", small / 2**20, "MiB")
        yield Figure("Windows, memory on a 10x store", large / small, "x", 1.5)


GROUPS = {"xarray": conversions}
