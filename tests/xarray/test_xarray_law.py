"""`to_xarray(op(from_xarray(x)))` is xarray's own `op(x)`, with dtypes, indexes and encoding."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.xarray import from_xarray, to_xarray

seeded = settings(max_examples=6, derandomize=True, deadline=None, database=None)


def tree(data):
    groups = {
        "/": data[["time", "lat"]].assign_attrs(top=1),
        "/surface": data[["t2m", "lsm", "words"]],
        "/surface/deep": data[["z"]].drop_attrs(deep=False),
        "/static": data[["raw"]],
        "/nothing": xr.Dataset(),
    }
    return xr.DataTree.from_dict(groups, name="archive")


def with_pandas_types(data):
    rows = np.arange(data.sizes["time"])
    kinds = pd.Categorical.from_codes(rows % 3 - 1, ["wet", "dry"], ordered=True)
    numbers = pd.array([None if i == 1 else 2**53 + 1 for i in rows], "Int64")
    zoned = data.indexes["time"].tz_localize("Europe/Paris")
    return data[["t2m"]].assign(kind=("time", kinds), n=("time", numbers), at=("time", zoned))


def with_multi_index(data):
    data = data[["t2m", "lsm"]].drop_vars("time").stack(cell=("lat", "lon"))
    rows = np.arange(data.sizes["time"])
    data = data.assign_coords(
        year=("time", rows // 2), half=("time", np.array(["a", "b"])[rows % 2])
    )
    return data.set_xindex(["year", "half"])


FORMS = {
    "dataset": lambda data: data,
    "array": lambda data: data["z"],
    "unnamed array": lambda data: data["t2m"].rename(None),
    "coordinate": lambda data: data["time"],
    "cftime index": lambda data: data[["t2m"]].assign_coords(time=data["day"].to_numpy()),
    "other indexes": lambda data: data[["z"]].drop_indexes(["time", "lat"]).set_xindex("day"),
    "no coordinates": lambda data: data[["z", "lsm"]].drop_vars(data.coords, errors="ignore"),
    "tree": tree,
    "pandas types": with_pandas_types,
    "multi-index": with_multi_index,
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@each_form
@seeded
@given(st.integers(1, 5), st.data())
def test_slices_permutations_and_masks(weather, same, form, steps, draws):
    data = form(weather(steps, seed=steps))
    td = from_xarray(data, "time")
    order = draws.draw(st.permutations(range(steps)))
    mask = np.array(draws.draw(st.lists(st.booleans(), min_size=steps, max_size=steps)))
    part = slice(*(draws.draw(st.integers(*ends)) for ends in [(-5, 5), (-5, 5), (1, 2)]))
    for index in (order, mask, part):
        same(to_xarray(td[index]), data.isel(time=index))


@each_form
@pytest.mark.parametrize("steps", [1, 3])
def test_splitting_and_joining(weather, same, form, steps):
    data = form(weather(steps))
    td = from_xarray(data, "time")
    same(to_xarray(td), data)
    same(to_xarray(torch.cat(td.split(2)[::-1])), data.isel(time=[2, 0, 1] if steps > 1 else [0]))
    same(to_xarray(tdinterop.collate(td.unbind(0))), data)
    apart = [from_xarray(data.isel(time=[i]), "time") for i in range(steps)]
    same(to_xarray(torch.cat(apart)), data)


@each_form
def test_a_row_is_xarrays_row(weather, form):
    data = form(weather())
    for i, row in enumerate(from_xarray(data, "time")):
        xr.testing.assert_identical(to_xarray(row), data.isel(time=i))


@each_form
@pytest.mark.parametrize("rows", [[], [1], [2, 0, 2]], ids=str)
def test_saving_and_pickling(weather, same, form, rows, tmp_path):
    data = form(weather())
    td = from_xarray(data, "time")[rows]
    td.save(tmp_path / "batch.safetensors")
    for back in (tdinterop.load(tmp_path / "batch.safetensors"), pickle.loads(pickle.dumps(td))):
        same(to_xarray(back), data.isel(time=rows))


@each_form
def test_collating_in_a_worker(weather, same, form):
    data, batches = form(weather(5)), [[4, 0, 2], [3, 1], [2]]
    rows = list(from_xarray(data, "time"))
    loader = DataLoader(rows, batch_sampler=batches, num_workers=1, timeout=60)
    for batch, index in zip(loader, batches, strict=True):
        same(to_xarray(batch), data.isel(time=index))


@settings(seeded, max_examples=12)
@given(
    st.lists(st.sampled_from(["time", "lat", "lon", "side"]), min_size=1, unique=True), st.data()
)
def test_any_dims_may_be_the_batch(weather, same, tmp_path_factory, dims, draws):
    data = weather()
    td = from_xarray(data, dims)
    assert (td.names, list(td.shape)) == (dims, [data.sizes[dim] for dim in dims])
    axis = draws.draw(st.integers(0, len(dims) - 1))
    order = draws.draw(st.permutations(range(td.shape[axis])))
    expected = data.isel({dims[axis]: order})
    shuffled = td[(*[slice(None)] * axis, order)]
    same(to_xarray(shuffled), expected)
    same(to_xarray(torch.cat(shuffled.split(2, axis), axis)), expected)
    same(to_xarray(tdinterop.collate(shuffled.unbind(axis))), expected)
    path = tmp_path_factory.mktemp("law") / "batch.safetensors"
    shuffled.save(path)
    same(to_xarray(tdinterop.load(path)), expected)


def test_files_join_whatever_their_packing_and_string_widths(tmp_path):
    parts = []
    for year, offset, name in [("2000", 0.0, "a"), ("2001", 900.0, "longer")]:
        times = pd.date_range(year, periods=2, freq="6h")
        data = xr.Dataset({"v": ("time", offset + np.arange(2))}, {"time": times})
        data["v"].encoding = {"dtype": "i2", "scale_factor": 0.25, "_FillValue": -1, "zlib": True}
        data["v"].encoding["add_offset"] = offset
        data.to_netcdf(tmp_path / year)
        numbers = np.arange(2, dtype=">i4" if offset else "<i4")
        data = xr.load_dataset(tmp_path / year, engine="netcdf4")
        parts.append(data.assign(name=("time", [name] * 2), n=("time", numbers)))
    tds, expected = [from_xarray(part, "time") for part in parts], xr.concat(parts, "time")
    tdinterop.save_batches(tds, tmp_path / "all", progress=False)
    rows = [row for td in tds for row in td]
    for td in (torch.cat(tds), tdinterop.collate(rows), tdinterop.load(tmp_path / "all")):
        out = to_xarray(td)
        xr.testing.assert_identical(out, expected)
        assert dict(out.dtypes) == dict(expected.dtypes)
        assert out["v"].encoding["zlib"]
        assert not {"source", "dtype", "scale_factor"} & {*out["v"].encoding, *out.encoding}
    out.to_netcdf(tmp_path / "joined.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "joined.nc"), expected)


@pytest.mark.parametrize("store", ["netcdf", "zarr2", "zarr3"])
@pytest.mark.filterwarnings("ignore:.*(Zarr|Consolidated)")
def test_a_files_encoding_survives_saving_and_writes_again(weather, same, store, tmp_path):
    def written(data, name):
        if store == "netcdf":
            data.to_netcdf(tmp_path / name)
        else:
            data.to_zarr(tmp_path / name, zarr_format=int(store[-1]))
        return xr.load_dataset(tmp_path / name, engine="netcdf4" if store == "netcdf" else "zarr")

    data = weather()[["t2m", "z", "lsm", "notes", "words"]].drop_vars("issued").drop_encoding()
    data.attrs = data["lsm"].attrs = {}
    data["z"].encoding = {"dtype": "int16", "scale_factor": 0.001, "_FillValue": -1}
    # xarray cannot write again the strings that it has read from zarr's format 2.
    data = written(data.drop_vars("notes") if store == "zarr2" else data, "first")
    from_xarray(data, "time").save(tmp_path / "batch.safetensors")
    back = to_xarray(tdinterop.load(tmp_path / "batch.safetensors"))
    same(back, data)
    xr.testing.assert_identical(written(back, "second"), data)
