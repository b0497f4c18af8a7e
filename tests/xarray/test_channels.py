"""Variables as the channels of one tensor, and back."""

import pickle

import numpy as np
import pytest
import torch
import xarray as xr

from tdinterop import TensorDict, UnbatchedTensor, collate
from tdinterop.adapters.xarray import Channels, Windows, from_xarray, to_xarray

NAMES = ["t2m", "z", "lsm"]


def test_each_channel_is_the_field_that_its_label_names(weather):
    data = weather()
    td = from_xarray(data, "time")
    channels = pickle.loads(pickle.dumps(Channels(td, NAMES)))
    assert channels.labels == ["t2m", "z[level=850]", "z[level=500]", "z[level=200]", "lsm"]
    fields = [data["t2m"], *(data["z"].sel(level=level) for level in (850, 500, 200)), data["lsm"]]
    for channel, field in zip(channels.stack(td).unbind(1), fields, strict=True):
        expected = field.broadcast_like(data["t2m"]).transpose("time", "lat", "lon")
        assert channel.tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize("rows", [[], [1], [2, 0, 1], 1], ids=str)
@pytest.mark.parametrize("keep", [("lat", "lon"), ("lon", "lat"), ("lon",), ()])
def test_unstack_is_the_inverse_of_stack(weather, same, rows, keep):
    data = weather()[NAMES]
    whole = from_xarray(data, "time")
    channels, td = Channels(whole, NAMES, keep), whole[rows]
    back = channels.unstack(channels.stack(td), like=td)
    assert isinstance(back.get("lsm"), UnbatchedTensor)
    same(to_xarray(back), data.isel(time=rows))


def test_windows_keep_their_steps_before_the_channels(weather, same):
    inputs = Windows(weather(6)[NAMES]).__getitems__([3, 0])["inputs"]
    channels = Channels(inputs, NAMES)
    assert channels.stack(inputs).shape == (2, 2, 5, 3, 4)
    same(to_xarray(channels.unstack(channels.stack(inputs), like=inputs)), to_xarray(inputs))


def test_gradients_pass_both_ways(weather):
    td = from_xarray(weather(2), "time")
    channels = Channels(td, NAMES)
    tensor = torch.rand(2, 5, 3, 4, dtype=torch.float64, generator=torch.manual_seed(0))
    assert torch.autograd.gradcheck(
        lambda x: channels.stack(channels.unstack(x, like=td)),
        tensor.requires_grad_(),
        fast_mode=True,
    )


def test_a_prediction_is_neither_rounded_nor_cut_to_its_first_row(weather):
    td = from_xarray(weather(), "time")
    channels = Channels(td, NAMES)
    tensor = torch.rand(3, 5, 3, 4, generator=torch.manual_seed(0))
    out = to_xarray(channels.unstack(tensor, like=td))
    assert out["lsm"].to_numpy().tolist() == tensor[:, 4].tolist()
    assert (out["t2m"].units, out["z"].units) == ("K", "m")
    assert channels.unstack(tensor).spec("z") == td.spec("z")


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("has_like", [True, False])
def test_a_prediction_of_zeros_keeps_its_rows_and_gradients(weather, rows, has_like):
    td = from_xarray(weather(rows), "time")
    tensor = torch.zeros(rows, 5, 3, 4, requires_grad=True)
    Channels(td, NAMES).unstack(tensor, like=td if has_like else None)["lsm"].sum().backward()
    assert tensor.grad[:, 4].all()


def test_a_flipped_grid_and_other_units_are_refused_but_not_another_patch(weather):
    data = weather()
    td = from_xarray(data, "time")
    channels = Channels(td, NAMES)
    for dim, other in [("lat", data.sortby("lat")), ("lon", data.roll(lon=2, roll_coords=True))]:
        with pytest.raises(ValueError, match=f"'t2m': expected {dim} in the order"):
            channels.stack(from_xarray(other, "time"))
        with pytest.raises(ValueError, match=f"'t2m': expected {dim} in the order"):
            channels.unstack(channels.stack(td), like=from_xarray(other, "time"))
    with pytest.raises(ValueError, match="'z': expected the units 'm', got 'dam'"):
        channels.stack(from_xarray(data.assign(z=data["z"].assign_attrs(units="dam")), "time"))
    moved = from_xarray(data.assign_coords(lat=data["lat"] + 5), "time")
    assert torch.equal(channels.stack(moved), channels.stack(td))


@pytest.mark.parametrize(
    "levels", [np.array([0.1, 0.2, 0.3], "f4"), list("abc"), np.arange(3).astype("m8[s]")], ids=str
)
def test_collated_samples_have_the_levels_of_their_source(weather, levels):
    data = weather()[["z"]].assign_coords(level=levels)
    td = from_xarray(data, "time")
    samples = [from_xarray(data.isel(time=i), []) for i in range(3)]
    channels = Channels(td, ["z"])
    assert torch.equal(channels.stack(collate(samples)), channels.stack(td))
    mixed = collate([samples[0], from_xarray(data.isel(time=1, level=[2, 1, 0]), [])])
    with pytest.raises(ValueError, match="'z': expected level"):
        channels.stack(mixed)
    with pytest.raises(ValueError, match="'z': expected the same level in all rows"):
        Channels(mixed, ["z"])


def test_a_trees_variables_go_by_path(weather):
    td = from_xarray(xr.DataTree.from_dict({"surface": weather()[["t2m"]]}), "time")
    assert torch.equal(Channels(td, ["surface/t2m"]).stack(td)[:, 0], td["surface", "t2m"])


def test_dims_in_another_order_go_by_name(weather):
    data = weather()
    channels = Channels(from_xarray(data, "time"), NAMES)
    stacked = [channels.stack(from_xarray(each, "time")) for each in (data, data.transpose())]
    assert torch.equal(*stacked)


def test_other_levels_sizes_and_types_are_refused(weather):
    data = weather()
    td = from_xarray(data, "time")
    channels = Channels(td, NAMES)
    with pytest.raises(ValueError, match=r"'z'.*level = \[850, 500, 200\]"):
        channels.stack(from_xarray(data.sortby("level"), "time"))
    with pytest.raises(ValueError, match=r"'t2m'.*\[3, 3, 4\]"):
        channels.stack(from_xarray(data.isel(lon=[0]), "time"))
    with pytest.raises(ValueError, match=r"expected the shape \[3, 5, 3, 4\]"):
        channels.unstack(torch.zeros(3, 4, 3, 4), like=td)
    with pytest.raises(KeyError, match=r"no variable 'sst'.*'t2m'"):
        Channels(td, ["sst"])
    with pytest.raises(ValueError, match=r"'big'.*no dim 'lat'.*\['lon'\]"):
        Channels(td, ["big"])
    with pytest.raises(TypeError, match=r"'day'.*plain numbers"):
        Channels(td, ["day"], keep=())
    with pytest.raises(ValueError, match=r"'x'.*no names"):
        Channels(TensorDict(x=torch.ones(2, 2)), ["x"])
    td["big"][0] = 2**24 + 1
    with pytest.raises(ValueError, match=r"'big'.*float32 cannot hold"):
        Channels(td, ["t2m", "big"], keep="lon").stack(td)
