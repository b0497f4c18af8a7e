"""Records come back from a checkpoint of the stock Trainer, and what DDP does to them."""

import inspect
import warnings

import lightning
import pytest
import torch
from processes import Processes
from torch import nn
from torch.nn.parallel import DistributedDataParallel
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


class Delayed(nn.Linear):
    def forward(self, x):
        self.inputs.push(x)
        return super().forward(self.inputs.read(2))


def two_steps_under_ddp(rank, broadcast):
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    option = {"forward_sync_buffers" if is_new else "broadcast_buffers": broadcast}
    layer = Delayed(1, 1)
    RecordTensor.create(layer, "inputs", 1, 2, torch.zeros(1))
    wrapped = DistributedDataParallel(nn.Sequential(layer), **option)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            wrapped(torch.tensor([rank + 1.0])).sum().backward()
    has_warned = any("DDP overwrites the history of inputs" in str(w.message) for w in caught)
    return layer.inputs.readrange(2)[0].tolist(), has_warned


def test_ranks_keep_their_own_history_or_are_warned_of_ddps_broadcast():
    with Processes(2) as processes:
        assert processes.run(two_steps_under_ddp, False) == [([1, 1], False), ([2, 2], False)]
        assert processes.run(two_steps_under_ddp, True) == [([1, 1], True), ([1, 2], True)]
