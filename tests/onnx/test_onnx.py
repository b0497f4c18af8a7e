"""torch.onnx.export, checked by onnxruntime."""

import lightning
import numpy as np
import onnxruntime
import pytest
import torch
from exporting import BY_KEY, Classifier, sample

from tdinterop import TensorDict


def check(path, model):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [each.name for each in session.get_inputs()] == list(feed(sample(1)))
    for rows in (1, 3, 7):
        td = sample(rows)
        scores, answer = session.run(None, feed(td))
        np.testing.assert_allclose(scores, model(td)["scores"].detach(), rtol=1e-5, atol=1e-5)
        assert answer.tolist() == model(td)["answer"].tolist()


def feed(td):
    tensors = {"batch_obs_x": td["obs", "x"], "batch_gain": td["gain"], "batch_pet": td["pet"]}
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def test_onnxruntime_gives_the_models_numbers_for_any_batch_size(tmp_path):
    model = Classifier().eval()
    program = torch.onnx.export(model, (sample(4),), tmp_path / "m.onnx", dynamic_shapes=BY_KEY)
    check(tmp_path / "m.onnx", model)
    torch.testing.assert_close(program(sample(5))[0], model(sample(5))["scores"])


class Lit(Classifier, lightning.LightningModule):
    pass


def test_lightning_exports_a_batch_in_a_tuple(tmp_path):
    model = Lit().eval()
    with pytest.raises(RuntimeError, match=r"in a tuple: \(td,\)"):
        model.to_onnx(tmp_path / "m.onnx", sample(4))
    model.to_onnx(tmp_path / "m.onnx", (sample(4),), dynamic_shapes=BY_KEY)
    check(tmp_path / "m.onnx", model)


class Reader(torch.nn.Module):
    def forward(self, batch):
        return batch["x"] + 1


@pytest.mark.parametrize(
    ("value", "valid"),
    [(["a", "b"], None), ([torch.ones(1), torch.ones(2)], None), (torch.ones(2), [True, False])],
)
def test_rows_that_would_become_constants_are_refused(value, valid):
    td = TensorDict(x=torch.ones(2), batch_size=[2]).set("odd", value, valid=valid)
    with pytest.raises(Exception, match=r"'odd'.*ONNX has tensors only"):
        torch.onnx.export(Reader().eval(), (td,))
