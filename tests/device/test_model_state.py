"""A container in a model follows it to a device, and a record there takes NumPy's arrays."""

import numpy as np
import pytest
import torch
from devices import CPU, DEVICE, waits
from schemas import Holder, T, check_state, table
from torch import nn

from tdinterop import RecordTensor
from tdinterop.nn import TensorDictParams
from tdinterop.testing import assert_close


def test_every_tensor_follows_the_model_and_casts_skip_exact_ones():
    model = Holder().to(DEVICE, torch.half)
    assert {t.device.type for t in [*model.parameters(), *model.buffers()]} == {DEVICE.type}
    assert (model.stats["weight"].dtype, model.stats["at"].dtype) == (torch.half, torch.float64)
    assert_close(model.float().stats(), table().to(DEVICE))
    check_state(model.to(CPU), 0)


def test_one_built_on_a_device_keeps_all_there():
    params = TensorDictParams(table().to(DEVICE))
    assert {t.device.type for t in [*params.parameters(), *params.buffers()]} == {DEVICE.type}
    assert_close(params.cpu().data, table())


def test_only_ragged_rows_make_a_read_wait():
    dense = TensorDictParams(table().exclude("rows")).to(DEVICE)
    params = TensorDictParams(table()).to(DEVICE)
    assert not waits(lambda: (dense(), params["weight"], params["pet"], params["age"]))
    assert waits(lambda: params["rows"])


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("saved_on", [CPU, DEVICE], ids=["cpu", "device"])
def test_a_checkpoint_loads_and_training_goes_on(saved_on, assign):
    model = Holder().to(DEVICE)
    model.load_state_dict(Holder(1).to(saved_on).state_dict(), assign=assign)
    home = saved_on if assign else DEVICE
    assert {t.device.type for t in [*model.stats.buffers(), model.stats["rows"][0]]} == {home.type}
    model(T([4.0, 5.0]).to(home)).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    check_state(model.to(CPU), 1, steps=1)


def test_a_record_takes_a_dict_of_arrays_with_no_wait():
    owner, pose = nn.Module(), np.zeros(2, np.float32)
    record = RecordTensor(owner, "obs", 1, 2, {"pose": pose, "reward": 0.0})
    owner.to(DEVICE)
    pose += 1
    assert not waits(lambda: record.push({"pose": pose, "reward": 0.5}))
    pose += 1
    assert record.peek()["pose"].device.type == DEVICE.type
    assert record.peek().decode() == {"pose": [1, 1], "reward": 0.5}
