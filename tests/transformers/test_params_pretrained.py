"""A container in a model comes back from the Trainer's checkpoints and from `from_pretrained`."""

import pytest
import torch
import transformers
from schemas import check_state, give_state, predict, table

from tdinterop import Spec
from tdinterop.nn import TensorDictParams
from tdinterop.testing import assert_close


class Config(transformers.PretrainedConfig):
    model_type = "holder"


class Plain(torch.nn.Module):
    def __init__(self, version):
        super().__init__()
        give_state(self, version)

    def forward(self, x):
        return {"loss": predict(self, x).sum()}


class Pretrained(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, version, config=None):
        super().__init__(config or Config())
        give_state(self, version)
        self.post_init()

    forward = Plain.forward


def train(model, folder, steps, **options):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=1,
        optim="sgd",
        learning_rate=1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"x": torch.tensor([4.0, 5.0])}]
    transformers.Trainer(model, arguments, train_dataset=rows).train(**options)


@pytest.mark.parametrize("cls", [Plain, Pretrained])
def test_resuming_restores_the_saved_labels(tmp_path, cls):
    train(cls(1), tmp_path, 1)
    resumed = cls(0)
    train(resumed, tmp_path, 2, resume_from_checkpoint=True)
    check_state(resumed, 1, steps=2)


def labelled(*labels):
    """The same tensors in shape, which `from_pretrained` insists on, with another meaning."""
    td = table(1).set("word", list(labels))
    return td.set("pet", [1, 0], spec=Spec("categorical", labels=labels))


class Labelled(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, labels=("a", "b")):
        super().__init__(config)
        with torch.device("cpu"):  # On the meta device, codes could not be checked.
            self.stats = TensorDictParams(labelled(*labels))
            self.schema = TensorDictParams(labelled(*labels)[:0])
        self.post_init()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_from_pretrained_restores_the_saved_labels(tmp_path, dtype):
    Labelled(Config(), ("yes", "no")).save_pretrained(tmp_path)
    options, expected = {}, labelled("yes", "no")
    if transformers.__version__ < "5":  # It gives the labels alone, as a partial state dict.
        with pytest.raises(RuntimeError, match="would not go with its labels"):
            Labelled.from_pretrained(tmp_path)
        options = {"labels": ("yes", "no")}
    model = Labelled.from_pretrained(tmp_path, dtype=dtype, **options)
    assert model.stats().decode() == expected.decode()
    assert model.schema().spec("pet") == expected.spec("pet")
    assert model.schema["pet"].device.type == "cpu"


class Blank(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.stats = TensorDictParams({"mean": torch.zeros(2)}, no_convert=True)
        self.schema, self.layer = TensorDictParams(), torch.nn.Linear(2, 1)
        self.post_init()


def test_from_pretrained_fills_statistics_and_an_empty_schema(tmp_path):
    saved = Blank(Config())
    saved.stats["mean"] += 2
    saved.schema = TensorDictParams(table(1).exclude("scale")[:0])
    saved.save_pretrained(tmp_path)
    model = Blank.from_pretrained(tmp_path)
    assert_close(model.stats(), saved.stats())
    assert_close(model.schema(), saved.schema())
