"""A record's history is a Dataset as it is."""

import numpy as np
import torch
import xarray as xr
from torch import nn

from tdinterop import RecordTensor
from tdinterop.adapters.xarray import from_xarray, to_xarray


def test_states_come_back_with_their_dims_attributes_and_ages():
    values = np.arange(6.0).reshape(2, 3)
    state = xr.Dataset({"position": (("env", "axis"), values, {"units": "m"})})
    ring = RecordTensor(nn.Module(), "ring", 0.5, 1.5, None)
    for step in range(4):
        ring.push(from_xarray(state.copy(data={"position": values + step}), ["env"]))
    history = to_xarray(ring.history())
    assert dict(history.sizes) == {"env": 2, "time": 3, "axis": 3}
    assert history.coords["age"].isel(env=1).values.tolist() == [1, 0.5, 0]
    assert history["position"].isel(env=1, axis=2).values.tolist() == [6, 7, 8]
    assert history["position"].attrs == {"units": "m"}


def test_a_record_of_tensors_has_age_along_time():
    ring = RecordTensor(nn.Module(), "ring", 1, 2, torch.zeros(2))
    ring.push(torch.ones(2))
    history = to_xarray(ring.history()).swap_dims(time="age")
    assert history["value"].sel(age=0).values.tolist() == [1, 1]
