"""A container in a model comes back from the stock Accelerator's checkpoints."""

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from schemas import Holder, check_state


def prepared(version):
    accelerator, model = Accelerator(cpu=True), Holder(version)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))


@pytest.mark.parametrize("safe", [True, False])
def test_load_state_restores_the_saved_labels(tmp_path, safe):
    prepared(1)[0].save_state(tmp_path, safe_serialization=safe)
    accelerator, model, optimizer = prepared(0)
    accelerator.load_state(tmp_path)
    accelerator.backward(model(torch.tensor([4.0, 5.0])))
    optimizer.step()
    check_state(model, 1, steps=1)


def test_save_model_drops_nothing(tmp_path):
    accelerator, model, _ = prepared(1)
    accelerator.save_model(model, tmp_path)
    fresh = Holder(0)
    fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    check_state(fresh, 1)
