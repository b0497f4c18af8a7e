"""What the entries are, what is refused, and containers that never came from xarray."""

import decimal

import hiding
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from manual import ROOT, run_page
from torch import Tensor

import tdinterop
from tdinterop import NonTensorData, Spec, TensorClass, TensorDict, UnbatchedTensor
from tdinterop.adapters.pandas import from_pandas
from tdinterop.adapters.xarray import Channels, from_xarray, to_xarray

STRING_DTYPES = [np.dtype("T")] if hasattr(np.dtypes, "StringDType") else []  # NumPy 1 has none.


def test_batch_membership_goes_by_name_and_not_by_length(weather):
    td = from_xarray(weather(), "time")
    assert td["z"].shape == (3, 4, 3, 3)
    assert td.spec("z").dims == ("lon", "level", "lat")
    assert all(isinstance(td.get(key), UnbatchedTensor) for key in ("lsm", "lat", "crs"))
    assert [td.spec(key).role for key in ("t2m", "lat", "time")] == ["data", "coordinate", "index"]
    assert (td.spec("day").calendar, td["day"].diff()[0]) == ("360_day", 86_400_000_000)


def test_a_variable_on_some_batch_dims_is_a_view_that_keeps_what_is_written(weather):
    data = weather()
    td = from_xarray(data, ["time", "lat"])
    assert td["lsm"].stride(0) == 0
    td = td.clone()
    td["lsm"][1] = ~td["lsm"][1]
    assert to_xarray(td)["lsm"].dims == ("time", "lat", "lon")
    np.testing.assert_array_equal(to_xarray(td)["lsm"][1], ~data["lsm"])
    with pytest.raises(ValueError, match=r"'lsm'.*'time', which is empty"):
        to_xarray(td.select("lsm")[:0])


def test_a_mask_over_two_batch_dims_is_pointwise_indexing(weather):
    data, mask = weather()[["t2m", "lsm"]], torch.eye(3, dtype=torch.bool).roll(1, 0)
    time, lat = (xr.Variable("dim_0", index.numpy()) for index in mask.nonzero().T)
    out = to_xarray(from_xarray(data, ["time", "lat"])[mask])
    xr.testing.assert_identical(out, data.isel(time=time, lat=lat))


def test_stacked_members_share_their_index(weather):
    data = weather()[["t2m"]].reset_coords(drop=True)
    td = from_xarray(data, "time")
    out = to_xarray(torch.stack([td, td * 2]).refine_names("member", "time"))
    xr.testing.assert_identical(out, xr.concat([data, data * 2], "member"))


def test_samples_with_no_batch_dims_collate(weather):
    data = weather()[["t2m"]].drop_vars(["area", "issued", "run"])
    samples = [from_xarray(data.isel(time=i), []) for i in range(3)]
    xr.testing.assert_identical(to_xarray(samples[1]), data.isel(time=1))
    xr.testing.assert_identical(to_xarray(tdinterop.collate(samples).refine_names("time")), data)


def test_only_copy_false_shares_memory_and_never_an_index(weather):
    data = weather()
    td = from_xarray(data, "time")
    out = to_xarray(td)
    for key in ("z", "lsm", "lon"):
        td[key].zero_()
    td.spec().attrs["history"].append("edited")
    xr.testing.assert_identical(data, weather())
    xr.testing.assert_identical(out, weather())
    shared = from_xarray(data, "time", copy=False)
    xr.testing.assert_identical(to_xarray(shared), data)
    shared["z"].zero_()
    shared["lon"].zero_()
    assert not data["z"].any()
    assert data["lon"].any()


def test_variables_picks_with_their_coordinates(weather, same):
    data = weather()
    same(to_xarray(from_xarray(data.chunk(time=2), "time", variables="t2m")), data[["t2m"]])
    same(to_xarray(from_xarray(data, "time", variables=["lsm"])), data[["lsm"]])
    tree = xr.DataTree.from_dict({"/": data[["time"]], "a": data[["t2m", "z"]], "b": data[["age"]]})
    out = to_xarray(from_xarray(tree, "time", variables=["a/z"]))
    assert (list(out.children), list(out["a"].data_vars)) == (["a"], ["z"])
    assert "time" in from_xarray(tree["a"], "time")


@pytest.mark.parametrize(
    "values",
    [
        pd.IntervalIndex.from_breaks([0.0, 1.0, 2.5]),
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.CategoricalIndex(pd.cut([1, 5], 2)),
        pd.date_range("2020", periods=2, tz="+02:00"),
        np.array(["a", None], object),
        pd.Index([2**53 + 1, None], dtype="Int64"),
        pd.CategoricalIndex(["b", "a"], ["b", "c", "a"], ordered=True),
        *[np.array(["a", "bc"], dtype) for dtype in STRING_DTYPES],
        np.array([1.5, 2.5], ">f8"),
        np.array([2**64 - 1, 0], "uint64"),
        xr.date_range("0001", periods=2, calendar="julian", use_cftime=True),
    ],
    ids=lambda values: str(values.dtype),
)
def test_rarer_types_come_back_batched_or_not(same, values):
    data = xr.Dataset({"v": ("x", values), "w": ("y", [1])}, {"x": values})
    same(to_xarray(from_xarray(data, "x").flip(0)), data.isel(x=[1, 0]))
    same(to_xarray(from_xarray(data, "y")), data)


def test_casts_renames_and_longer_strings_are_kept(weather):
    td = from_xarray(weather(), "time", variables=["big", "words", 7]).double()
    td[0] = {"words": ["much longer", "b"]}
    td.rename_key_("7", "seven")
    out = to_xarray(td)
    assert (out["big"].dtype, out["words"][0, 0], "seven" in out) == ("f8", "much longer", True)


def test_static_strings_that_differ_follow_the_rows(weather):
    parts = [from_xarray(weather(1).assign_coords(run=name), "time") for name in ("one", "two")]
    assert to_xarray(torch.cat(parts))["run"].to_numpy().tolist() == ["one", "two"]


@pytest.mark.parametrize("convert", [lambda data: data, lambda data: from_xarray(data, "time")])
def test_like_gives_predictions_their_names_and_coordinates(weather, same, convert):
    data = weather()[["t2m"]]
    values = torch.tensor(data["t2m"].to_numpy(), requires_grad=True)
    same(
        to_xarray(TensorDict(t2m=values, batch_size=[3], names=["time"]), like=convert(data)), data
    )
    with pytest.raises(RuntimeError, match=r"t2m.*sizes \[3, 4\]"):
        to_xarray(TensorDict(t2m=values.mT, batch_size=[3], names=["time"]), like=convert(data))


def test_like_may_not_mislabel_dims_or_lend_the_coordinates_of_other_rows(weather):
    data = weather()[["t2m"]].isel(lon=[0, 1, 2]).drop_vars("area")
    td = from_xarray(data, "time")
    with pytest.raises(ValueError, match=r"'t2m'.*\['lon', 'lat'\], got \['lat', 'lon'\]"):
        to_xarray(td.select("t2m"), like=data.transpose())
    with pytest.raises(ValueError, match=r"\('a', 'time'\).*values that like has"):
        to_xarray(TensorDict(a=td.exclude("day").flip(0)), like=TensorDict(a=td))
    xr.testing.assert_identical(to_xarray(td.exclude("day"), like=data), data)


def test_a_containers_own_like_lends_no_coordinates_to_other_rows(weather):
    td = from_xarray(weather()[["t2m"]], "time")
    with pytest.raises(RuntimeError, match=r"'time'.*indexes differ"):
        td.exclude("day").flip(0).like(td)
    assert torch.equal(td.exclude("day").like(td)["day"], td["day"])
    assert torch.equal(td.flip(0).like(td)["day"], td["day"].flip(0))
    with pytest.raises(RuntimeError, match=r"like= to have the batch size \[2\]"):
        to_xarray(td[:2], like=td)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("places", [[10.0, 20.0, 30.0], ["a", "b", "c"]])
def test_a_grid_in_another_order_is_not_paired_in_silence(places):
    data = xr.Dataset({"t": (("time", "at"), np.arange(6.0).reshape(2, 3))}, {"at": places})
    orders = [[0, 1, 2], [0, 1, 2], [2, 1, 0], [0, 1], [1, 2]]
    td, again, flipped, first, last = (from_xarray(data.isel(at=at), "time") for at in orders)
    with pytest.warns(UserWarning, match="coordinates of 'at' differ"):
        td - flipped
    for target, source in [(td, flipped), (first, last)]:
        with pytest.raises(UserWarning, match="coordinates of 'at' differ"):
            target[0] = source[0]
    td[0] = again[1]
    assert (td - again)["t"].tolist() == [[3, 3, 3], [0, 0, 0]]
    assert (last - first)["t"].tolist() == data["t"].diff("at").values.tolist()


def test_like_reads_no_variable_that_it_does_not_describe(weather):
    data = weather()[["t2m"]]
    model = data.assign(refused=("time", np.zeros(3, "i4,f4")))
    xr.testing.assert_identical(to_xarray(from_xarray(data, "time"), like=model), data)


def test_the_order_of_unnamed_dims_is_not_guessed(weather):
    data = weather()[["t2m"]]
    turned = from_xarray(data, ["time", "lat"]).transpose(0, 1)
    assert not {"time", "lat"} & set(to_xarray(turned.rename(None)).dims)
    xr.testing.assert_identical(to_xarray(turned.rename(None, "time"), like=data), data)


PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}


@pytest.mark.parametrize(
    ("encoding", "values", "is_packed"),
    [
        (PACKED, [np.nan, 300.25], True),
        (PACKED, [np.nan, np.nan], True),
        (PACKED, [300, 700], False),
        (PACKED, [-50, 300], False),
        (PACKED, [np.inf, 300], False),
        (PACKED, [180.01, 300], False),
        ({"dtype": "int8", "_FillValue": -1}, [0.5, 1], False),
        ({"dtype": "int8"}, [np.nan, 1], False),
        ({"dtype": "int8", "_FillValue": -1, "_Unsigned": "true"}, [200, np.nan], True),
    ],
)
def test_a_prediction_is_packed_only_if_it_fits(tmp_path, encoding, values, is_packed):
    like = xr.Dataset({"v": xr.Variable("x", [1.0, 2.0], encoding=encoding)})
    td = TensorDict(v=np.array(values, "f8"), batch_size=[2], names=["x"])
    out = to_xarray(td, like=like)
    assert out["v"].encoding == (encoding if is_packed else {})
    out.to_netcdf(tmp_path / "out.nc")
    np.testing.assert_allclose(xr.load_dataset(tmp_path / "out.nc")["v"], values)


def test_objects_in_cells_are_copied_too():
    data = xr.Dataset({"v": ("x", np.array([[1], [1, 2]], object))})
    from_xarray(data, "x")["v"][0].append(3)
    assert data["v"].to_numpy()[0] == [1]


def test_an_import_inside_another_container_is_a_group_on_the_same_rows(weather, same):
    data = weather()[["t2m"]]
    out = to_xarray(TensorDict(x=from_xarray(data, "time"), y=torch.ones(3), batch_size=[3]))
    assert out["y"].dims == ("time",)
    same(out["x"].to_dataset(), data)


def test_an_array_whose_values_have_lost_their_dims_becomes_a_dataset(weather):
    td = from_xarray(weather()["t2m"], "time")
    td["t2m"] = td["t2m"].sum(-1)
    assert to_xarray(td)["t2m"].dims == ("time", "t2m_dim_0")


def test_bad_arguments_say_what_there_is(weather):
    data = weather()
    with pytest.raises(ValueError, match=r"no dim 'tim'.*'time', 'lat'"):
        from_xarray(data, "tim")
    with pytest.raises(KeyError, match=r"no variable 'sst'.*'t2m', 'z'"):
        from_xarray(data, "time", variables=["sst"])
    with pytest.raises(TypeError, match="list of names as batch_dims"):
        from_xarray(data, 1)
    with pytest.raises(ValueError, match="each name once"):
        from_xarray(data, ["time", "time"])
    with pytest.raises(ValueError, match=r"'/a': 3, '/b': 2"):
        from_xarray(xr.DataTree.from_dict({"a": data, "b": weather(2)}), "time")
    with pytest.raises(ValueError, match="a name for each batch dim"):
        to_xarray(TensorDict(batch_size=[3]), like=data)


def test_what_cannot_be_kept_is_refused_by_name():
    dates = [xr.date_range("2000", periods=1, calendar=c)[0] for c in ("noleap", "360_day")]
    for values in (np.zeros(2, "i4,f4"), np.array(dates)):
        with pytest.raises(TypeError, match="entry 'odd'"):
            from_xarray(xr.Dataset({"odd": ("x", values)}), "x")
    coords = xr.Coordinates.from_xindex(xr.indexes.RangeIndex.arange(0.0, 2.0, 1.0, dim="x"))
    with pytest.raises(TypeError, match=r"'x'.*drop_indexes"):
        from_xarray(xr.Dataset(coords=coords), "x")


class Observation(TensorClass):
    mean: Tensor
    spec: Tensor


def test_a_rollout_exports_with_dotted_keys():
    td = TensorDict(
        obs=Observation(mean=torch.ones(2, 3, 2), spec=torch.ones(2, 3), batch_size=[2, 3]),
        agents=TensorDict(hp=torch.ones(2, 3, 4, dtype=torch.bfloat16), batch_size=[2, 3, 4]),
        note=[list("abc"), list("def")],
        seed=NonTensorData(7),
        scale=UnbatchedTensor(torch.ones(2)),
        batch_size=[2, 3],
        names=["env", "time"],
    )
    td.set("action", [[0, 1, -1], [1, 1, 0]], spec=Spec("categorical", labels=["left", "right"]))
    td.set("reward", torch.ones(2, 3), valid=torch.eye(2, 3) == 0, spec=Spec(attrs={"units": "$"}))
    out = to_xarray(td)
    assert {name: variable.dims[2:] for name, variable in out.items() if variable.ndim > 2} == {
        "obs.mean": ("obs.mean_dim_0",),
        "agents.hp": ("agents_dim_2",),
    }
    assert (out["obs.spec"].dims, out["scale"].dims) == (("env", "time"), ("scale_dim_0",))
    assert out["action"].fillna("-").to_numpy().tolist()[0] == ["left", "right", "-"]
    assert (out["note"][1, 0], out["seed"], out["agents.hp"].dtype) == ("d", 7, "float32")
    assert (out["reward"].count(), out["reward"].units) == (4, "$")
    assert to_xarray(td["obs"].rename(None))["spec"].dims == ("dim_0", "dim_1")


def test_a_frame_exports_as_pandas_own_types():
    frame = pd.DataFrame(
        {
            "n": pd.array([2**53 + 1, None]),
            "kind": pd.Categorical(["b", None], ["b", "a"], ordered=True),
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "when": pd.to_datetime(["2020-01-01", None]),
            "x": [1.0, 2.0],
            "y": [3.0, 4.0],
        },
        pd.Index([5, 9], name="id"),
    )
    out = to_xarray(from_pandas(frame, groups={"xy": ["x", "y"]}))
    pd.testing.assert_frame_equal(out.drop_dims("xy_dim_0").to_dataframe(), frame.iloc[:, :4])
    assert out["xy"].sel(id=9, xy_dim_0="x") == 2


def test_a_null_row_of_a_nested_container_is_null_in_each_entry():
    inner = TensorDict(x=torch.ones(2, 2), n=[1, 2], s=["a", "b"], batch_size=[2])
    inner.set("price", [150, 5], spec=Spec("decimal", scale=2))
    out = to_xarray(TensorDict(batch_size=[2]).set("p", inner, valid=[True, False]))
    assert all(v[0].notnull().all() and v[1].isnull().all() for v in out.values())
    assert out["p.price"][0] == decimal.Decimal("1.50")


def test_what_xarray_has_no_place_for_is_refused_by_key():
    with pytest.raises(TypeError, match=r"\('a', 'tokens'\).*ragged"):
        to_xarray(TensorDict(a={"tokens": [[1], [1, 2]]}, batch_size=[2]))
    with pytest.raises(ValueError, match=r"'n'.*nulls"):
        to_xarray(TensorDict(batch_size=[2]).set("n", [[1], [2]], valid=[True, False]))
    with pytest.raises(ValueError, match=r"both be called 'a\.b'"):
        to_xarray(TensorDict({"a": {"b": [1]}, "a.b": [2]}, [1]))
    with pytest.raises(ValueError, match=r"'x'.*one name for each dim"):
        to_xarray(TensorDict(batch_size=[1]).set("x", [[1]], spec=Spec(dims=["a", "b"])))


def test_files_hold_numpy_dtypes_but_no_other_classes(tmp_path):
    kept = [np.dtype(object, metadata={"element_type": str}), np.dtype(">i2"), *STRING_DTYPES, str]
    TensorDict(x=NonTensorData(kept)).save(tmp_path / "a")
    back = tdinterop.load(tmp_path / "a")["x"]
    assert (back, back[0].metadata) == (kept, kept[0].metadata)
    for value in (np.dtype("i4,f4"), xr.Dataset):
        with pytest.raises(TypeError, match="only by pickle"):
            TensorDict(x=NonTensorData(value)).save(tmp_path / "b")


@pytest.mark.filterwarnings("error")
def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "xarray.md", tmp_path) == []


def test_fields_may_hide_methods():
    td = hiding.plain([0, 1]).set("x", torch.ones(2, 3), spec=Spec(dims=["lat"]))
    td.names = ["time"]
    hidden = hiding.hide(td)
    xr.testing.assert_identical(to_xarray(hidden, like=hidden), to_xarray(td))
    channels = Channels(hidden, "x", keep="lat")
    assert torch.equal(channels.unstack(channels.stack(hidden), like=hidden)["x"], td["x"])
