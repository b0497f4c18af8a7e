"""Records come back from a checkpoint of the stock Trainer."""

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tdinterop import RecordTensor, Spec, TensorDict

KINDS = Spec("categorical", labels=["even", "odd"])


class Remembering(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        RecordTensor.create(self, "inputs", 1, 4, torch.zeros(1))
        RecordTensor.create(self, "states", 1, 2, None, persist_temporal=True)

    def validation_step(self, x, index):
        self.inputs.push(x)
        self.states.push(TensorDict(x=x, batch_size=[1]).set("kind", x.long() % 2, spec=KINDS))

    def training_step(self, x, index):
        self.validation_step(x, index)
        return self.layer(self.inputs.select(1.0)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(model, first, last, epochs, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
    trainer.fit(model, DataLoader(torch.arange(first, last + 1.0)), **options)
    return trainer


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:You defined a")
def test_loading_and_resuming_go_on_from_the_same_history(tmp_path):
    model, path = Remembering(), tmp_path / "last.ckpt"
    model.states.duration = 3
    with torch.inference_mode():  # As the sanity check does, before any training.
        model.validation_step(torch.zeros(1), 0)
    fit(model, 1, 6, epochs=1).save_checkpoint(path)

    loaded = Remembering.load_from_checkpoint(path, weights_only=True)
    assert (loaded.inputs.readrange(4).tolist(), loaded.inputs.pointer) == ([[3, 4, 5, 6]], 3)
    assert loaded.states.history().decode() == model.states.history().decode()

    resumed = Remembering()
    fit(resumed, 7, 7, epochs=2, ckpt_path=path)
    assert resumed.inputs.readrange(4).tolist() == [[4, 5, 6, 7]]
    assert resumed.states.history().decode("kind") == [["odd", "even", "odd"]]
