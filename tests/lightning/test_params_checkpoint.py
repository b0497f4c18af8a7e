"""A container in a model comes back from a checkpoint of the stock Trainer."""

import lightning
import pytest
import torch
from schemas import Holder, check_state
from torch.utils.data import DataLoader


class Lit(Holder, lightning.LightningModule):
    def training_step(self, x, index):
        return self(x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def fit(model, epochs, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
    trainer.fit(model, DataLoader(torch.tensor([[4.0, 5.0]])), **options)
    return trainer


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_loading_and_resuming_restore_the_saved_labels(tmp_path):
    fit(Lit(1), epochs=1).save_checkpoint(tmp_path / "last.ckpt")
    check_state(Lit.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True), 1, steps=1)
    resumed = Lit(0)
    fit(resumed, epochs=2, ckpt_path=tmp_path / "last.ckpt")
    check_state(resumed, 1, steps=2)
