"""The Loader under Lightning's Trainer and Fabric."""

import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from processes import Processes
from resuming import ROWS, Net, check_killed_and_resumed, die, loader, out_of_order, rows
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from tdinterop.adapters.lightning import BatchHooks, DataModule, Fabric, predict
from tdinterop.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:Couldn't infer the batch indices")


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


class Stock(Net, lightning.LightningModule):
    dies_at = None

    def training_step(self, batch):
        if self.global_step == self.dies_at:
            die()
        return self(batch)

    def validation_step(self, batch):
        self.log("id", batch["id"].float().mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


class Hooked(BatchHooks, Stock):
    pass


def trainer(saving=None, ranks=1, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        callbacks=saving,
        enable_checkpointing=saving is not None,
        **quiet | {"max_epochs": 3} | options,
    )


@pytest.mark.parametrize(
    ("when", "limit"),
    [
        ({"every_n_train_steps": 1}, {}),
        ({"every_n_train_steps": 1}, {"max_steps": 9}),
        ({"save_on_train_epoch_end": False}, {}),
        ({"save_on_train_epoch_end": False}, {"max_steps": 9}),
        ({"save_on_train_epoch_end": True}, {}),
    ],
    ids=str,
)
def test_any_checkpoint_resumes_with_no_adapter(tmp_path, when, limit):
    whole, saving = Stock(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    trainer(saving, **limit).fit(whole, loader(5), loader())
    assert len({str(ids) for ids in whole.seen}) == 9
    for step in [3, 4, 6] if "every_n_train_steps" in when else [3, 6]:
        rest, path = Stock(), tmp_path / f"step={step}.ckpt"
        trainer(**limit).fit(rest, loader(5), loader(), ckpt_path=path)
        assert rest.outcome() == (whole.seen[step:], whole.outcome()[1])


@pytest.mark.skipif(
    lightning.__version__ < "2.5", reason="with a DataLoader, it goes back to the ended epoch"
)
def test_the_loader_follows_lightnings_count_of_epochs(tmp_path):
    """With max_steps, Lightning cuts the epoch after an epoch's end short, for any loader."""

    class Counting(Stock):
        def training_step(self, batch):
            epochs.append(self.current_epoch)
            return self(batch)

    runs = []
    for make in (lambda: DataLoader(rows(), 5), lambda: loader(5)):
        folder, model, epochs = tmp_path / str(len(runs)), Counting(), []
        saving = ModelCheckpoint(folder, "{step}", save_on_train_epoch_end=True)
        trainer(saving, max_epochs=1).fit(Stock(), make())
        trainer(max_epochs=-1, max_steps=6).fit(model, make(), ckpt_path=folder / "step=3.ckpt")
        runs.append(epochs)
    assert runs[0] == runs[1]
    assert len({str(ids) for ids in model.seen}) == 3
    assert model.seen[0] != next(iter(loader(5)))["id"].tolist()


def test_an_epoch_that_max_steps_has_ended_warns(tmp_path):
    first = trainer(max_steps=2)
    first.fit(Stock(), loader(5))
    first.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match="left out"):
        trainer().fit(Hooked(), loader(5), ckpt_path=tmp_path / "last.ckpt")
    saving = [ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)]
    trainer(saving, max_epochs=1).fit(Stock(), loader(5))
    for step in (2, 3):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*left out")
            trainer().fit(Hooked(), loader(5), ckpt_path=tmp_path / f"step={step}.ckpt")


def test_another_batch_size_within_an_epoch_warns(tmp_path):
    trainer(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), max_steps=2).fit(
        Stock(), loader()
    )
    with pytest.warns(UserWarning, match="may cut some short"):
        trainer().fit(Stock(), loader(2), ckpt_path=tmp_path / "step=2.ckpt")


def fit(rank, folder, mode):
    model = Hooked()
    model.dies_at = 5 if mode == "killed" else None
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=4)
    path = folder / "step=4.ckpt" if mode == "resumed" else None
    trainer(saving, 2).fit(model, DataModule(loader(), loader()), ckpt_path=path)
    return model.outcome()


def test_two_ranks_that_are_killed_end_with_the_same_weights(processes, tmp_path):
    check_killed_and_resumed(processes, fit, tmp_path)


def evaluates(rank):
    for data in [loader(), loader(collate_fn=lambda batch: {"id": batch["id"]})]:
        means = trainer(ranks=2).validate(Hooked(), data, verbose=False)
        assert means == [{"id": pytest.approx((ROWS - 1) / 2)}]
    for data in out_of_order():
        for ranks in (2, 1, 2):  # One rank of a job may run a Trainer of its own.
            assert_close(predict(trainer(ranks=ranks), Hooked(), data), rows())
    with pytest.raises(ValueError, match=f"all {ROWS} rows"):
        predict(trainer(ranks=2), Hooked(), loader(drop_last=True))


def test_means_are_exact_and_predictions_in_order(processes):
    processes.run(evaluates)


def with_fabric(rank, folder, mode):
    fabric, net = Fabric(accelerator="cpu", devices=2, strategy="ddp"), Net()
    fabric.launch()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.3, momentum=0.5))
    data = fabric.setup_dataloaders(loader())
    state = {"model": model, "optimizer": optimizer, "data": data}
    if mode == "resumed":
        fabric.load(folder / "saved", state)
    for _ in range(data.epoch, 3):
        for batch in data:
            if mode == "killed" and len(net.seen) == 5:
                die()
            optimizer.zero_grad()
            fabric.backward(model(batch))
            optimizer.step()
            if mode == "killed" and len(net.seen) == 4:
                fabric.save(folder / "saved", state)
    return net.outcome()


def test_fabric_shards_once_and_resumes_after_a_kill(processes, tmp_path):
    check_killed_and_resumed(processes, with_fabric, tmp_path)


def test_a_stateful_dataloader_does_not_write_old_data_back(tmp_path):
    first = trainer(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2), max_steps=2)
    first.fit(Hooked(), StatefulDataLoader(rows(), 5))
    model, changed = Hooked(), rows()
    changed["id"] += 100
    trainer(max_steps=3).fit(
        model, StatefulDataLoader(changed, 5), ckpt_path=tmp_path / "step=2.ckpt"
    )
    assert model.seen == [[110, 111, 112]]
    prepared = Fabric(accelerator="cpu").setup_dataloaders(data := StatefulDataLoader(rows(), 5))
    assert len(next(iter(prepared))) == 5
    assert data.state_dict()["dataset_state"] is None


def test_a_stock_stateful_dataloader_writes_old_data_back_unless_given_a_subset():
    """The silent limit in docs/silent.md, and its way out."""
    for wrap, first_id in [(lambda data: data, 5), (lambda data: Subset(data, range(ROWS)), 105)]:
        first, changed = StatefulDataLoader(wrap(rows()), 5), rows()
        next(iter(first))
        changed["id"] += 100
        second = StatefulDataLoader(wrap(changed), 5)
        second.load_state_dict(first.state_dict())
        assert next(iter(second))["id"][0] == first_id
