"""A Lightning training step on a container, against the same step on a plain dict."""

import itertools
import logging
import statistics
import time
import warnings

import lightning
import torch
from harness import Figure
from torch import nn
from torch.utils.data import DataLoader

from tdinterop import TensorDict
from tdinterop.adapters.lightning import BatchHooks

ROWS, STEPS, ROUNDS = 64, 40, 12


class Classifier(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(128, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.net = nn.Sequential(*layers, nn.Linear(width, 10))
        self.starts = []

    def training_step(self, batch, index):
        # From one to the next is a whole turn of the loop. CPU time spares it from other programs.
        self.starts.append(time.process_time())
        loss = nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Hooked(BatchHooks, Classifier):
    pass


def fit(model, batches):
    """The seconds of each step. The batches are ready-made, so that loading does not count."""
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(quiet, False))
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(model, DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch))
    return [end - start for start, end in itertools.pairwise(model.starts)]


def lightning_step():
    """An MLP with Adam, on 64 rows of 8 keys. The small one shows the fixed cost of a step."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    dicts = [
        {"x": torch.randn(ROWS, 128), "y": torch.randint(10, (ROWS,))}
        | {f"k{i}": torch.randn(ROWS, 16) for i in range(6)}
        for _ in range(STEPS)
    ]
    containers = [TensorDict(batch, [ROWS]) for batch in dicts]
    contenders = [(Classifier, dicts), (Classifier, containers), (Hooked, containers)]
    for width in (512, 32):
        medians = [[] for _ in contenders]
        for _ in range(ROUNDS):
            models = [cls(width) for cls, _ in contenders]
            for model, (_, batches), found in zip(models, contenders, medians, strict=True):
                found.append(statistics.median(fit(model, batches)))
                torch.testing.assert_close(model.state_dict(), models[0].state_dict())
        plain, stock, hooked = map(min, medians)
        yield Figure(f"step on a dict, width {width}", plain * 1e3, "ms")
        yield Figure("  a container's time over that", stock / plain, "", 1.03)
        yield Figure("  with BatchHooks", hooked / plain, "", 1.03)


GROUPS = {"lightning": lightning_step}
