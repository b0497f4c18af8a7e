"""The adapter with both of Lightning's packages, its CLI, hyperparameters and torchmetrics."""

import importlib
import math
import pickle
import sys

import fsspec
import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torchmetrics
from processes import Processes
from torch import nn

from tdinterop import Spec, TensorDict, cat
from tdinterop.adapters.lightning import BatchHooks, DataModule, Metric, predict
from tdinterop.data import Loader
from tdinterop.testing import assert_close

pytestmark = [
    pytest.mark.filterwarnings("error:You have overridden"),
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
]
QUIET = dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False)
QUIET |= {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0}
BARE = QUIET | {"logger": False, "enable_checkpointing": False}


def rows(count=5):
    names = [str(n) for n in range(count)]
    return TensorDict(name=names, r=[torch.ones(n + 1) for n in range(count)], batch_size=[count])


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), []

    def training_step(self, batch):
        return self.layer.weight.sum()

    def validation_step(self, batch):
        self.seen.append(batch)
        self.log("mean", sum(map(int, batch["name"])) / len(batch), sync_dist=True)

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Unified(Steps, BatchHooks, lightning.pytorch.LightningModule):
    pass


class Standalone(Steps, BatchHooks, pytorch_lightning.LightningModule):
    pass


each_package = pytest.mark.parametrize(
    ("package", "cls"),
    [(lightning.pytorch, Unified), (pytorch_lightning, Standalone)],
    ids=["lightning", "pytorch_lightning"],
)


@each_package
def test_a_whole_run(package, cls):
    model, trainer = cls(), package.Trainer(precision="64-true", **BARE)
    data = DataModule(rows(), rows(), predict=rows(), batch_size=2, val_batch_size=3)
    trainer.fit(model, data)
    assert (trainer.global_step, trainer.callback_metrics["mean"]) == (3, 2)
    assert [(len(b), b["r"].dtype) for b in model.seen] == [(3, torch.float64), (2, torch.float64)]
    assert_close(predict(trainer, model, data), rows().double())
    package.Trainer(**BARE).fit(pickle.loads(pickle.dumps(cls())), DataModule(rows()))  # No val.


@each_package
def test_batch_hooks_of_the_model_and_of_the_data_module_run(package, cls):
    class Model(cls):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch.replace(model=batch["name"])

    class Other(package.LightningDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch.replace(before=batch["name"])

    class Data(DataModule, Other):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            batch = super().transfer_batch_to_device(batch, device, dataloader_idx)
            return batch.replace(moved=batch["name"])

    model = Model()
    with pytest.warns(
        UserWarning, match="overridden `on_after_batch_transfer` in `LightningModule`"
    ):
        package.Trainer(**BARE).validate(model, Data(val=rows()), verbose=False)
    assert list(model.seen[0].keys()) == ["name", "r", "before", "moved", "model"]


def test_the_hooks_come_before_the_module_however_the_bases_are_written():
    for package in (lightning.pytorch, pytorch_lightning):
        base = type("Base", (package.LightningModule,), {})
        assert type("Model", (base, BatchHooks), {}).log is BatchHooks.log
    assert issubclass(type("Model", (BatchHooks,), {}), lightning.pytorch.LightningModule)
    with pytest.raises(TypeError, match="LightningModules of both"):
        type("Mixed", (Unified, pytorch_lightning.LightningModule), {})


def test_a_split_may_name_files(tmp_path):
    path, url = tmp_path / "rows.safetensors", f"memory://{tmp_path.name}/rows.safetensors"
    splits = {"text": str(path), "path": path, "folder": tmp_path, "list": [path], "url": url}
    data = DataModule(val=splits, test=["a text", "b"], batch_size=5)
    with pytest.raises(FileNotFoundError):
        data.val_dataloader()
    rows().save(path)
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    for (batch,) in data.val_dataloader().values():
        assert_close(batch, rows())
    assert list(data.test_dataloader()) == [["a text", "b"]]


def test_the_number_of_workers_is_an_attribute():
    data = DataModule(rows(), rows(), num_workers=2)
    assert data.train_dataloader().num_workers == 2
    data.num_workers = 1
    assert data.val_dataloader().num_workers == 1


@each_package
def test_saved_hyperparameters_may_hold_containers(package, cls, tmp_path):
    class Data(DataModule):
        def __init__(self, train, batch_size, **options):
            super().__init__(train, batch_size=batch_size, **options)
            self.save_hyperparameters()

    class Model(cls):
        def __init__(self, means):
            super().__init__()
            self.save_hyperparameters()

    means, logger = TensorDict(x=torch.ones(2)), package.loggers.CSVLogger(tmp_path)
    trainer = package.Trainer(logger=logger, **QUIET)
    trainer.fit(Model(means), Data(rows(), 2, val_batch_size=4))
    assert "train: TensorDict(batch_size=[5])" in next(tmp_path.rglob("hparams.yaml")).read_text()
    path = trainer.checkpoint_callback.best_model_path
    data = Data.load_from_checkpoint(path)
    assert (data.batch_size, data.val_batch_size) == (2, 4)
    assert_close(data.train, rows())
    assert_close(Model.load_from_checkpoint(path).hparams.means, means)


class Longest(Metric):
    """The rows so far, and the longest of them."""

    def __init__(self):
        super().__init__()
        self.add_state("rows", [], "cat")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, batch):
        self.rows.append(batch)
        self.count += len(batch)

    def compute(self):
        joined = cat(self.rows)
        return {"row": joined[joined["r"].lengths.topk(1).indices], "count": self.count[None]}


def test_a_metric_takes_keeps_and_returns_containers():
    metric = Longest()
    assert_close(metric(rows()[3:])["row"], rows()[4:])
    assert_close(metric(rows()[:3])["row"], rows()[2:3])
    metric = metric.clone().to("cpu").set_dtype(torch.float64)
    for _ in range(2):  # The second result is the cached one.
        assert_close(metric.compute()["row"], rows()[4:].double())
        assert metric.compute()["count"].shape == ()


def test_results_of_metrics_are_logged_and_a_null_is_no_0():
    class Counts(Longest):
        def compute(self):
            return TensorDict(rows=self.count.float()).set("none", self.count, valid=False)

    class Model(Unified):
        def __init__(self):
            super().__init__()
            self.metrics = torchmetrics.MetricCollection({"a": Counts()})

        def validation_step(self, batch):
            self.metrics.update(batch)

        def on_validation_epoch_end(self):
            self.log_dict(self.metrics.compute())

    (result,) = lightning.Trainer(**BARE).validate(Model(), DataModule(val=rows()), verbose=False)
    assert result["a/rows"] == 5
    assert math.isnan(result["a/none"])


def on_two_ranks(rank):
    for cut in (2, 5):  # With 5, the second rank has no update.
        metric, own = Longest(), [rows()[:cut], rows()[cut:]][rank]
        if len(own):
            metric.update(own)
        assert_close(metric.compute()["row"], rows()[4:])
        assert (metric.compute()["count"], sum(map(len, metric.rows))) == (5, len(own))
    trainer = pytorch_lightning.Trainer(devices=2, strategy="ddp", **BARE)
    data = DataModule(val=rows(), predict=rows(), batch_size=4)
    assert trainer.validate(Standalone(), data, verbose=False) == [{"mean": pytest.approx(2)}]
    assert_close(predict(trainer, Standalone(), data), rows())


def test_two_ranks():
    with Processes(2) as processes:
        processes.run(on_two_ranks)


@each_package
def test_the_command_line(package, cls, tmp_path, monkeypatch):
    rows()[:3].save(tmp_path / "a.safetensors")
    rows()[3:].save(tmp_path / "b.safetensors")
    words = [
        *(f"--trainer.{name}={value}" for name, value in BARE.items()),
        f"--data.train={tmp_path}/*.safetensors",
        f"--data.val=[{tmp_path}/b.safetensors, {tmp_path}/a.safetensors]",
        "--data.batch_size=2",
        "--data.val_batch_size=4",
        "--data.num_workers=0",
    ]
    monkeypatch.setattr(sys, "argv", ["train.py", "fit", *words])
    monkeypatch.chdir(tmp_path)
    cli = importlib.import_module(f"{package.__name__}.cli").LightningCLI(cls, DataModule)
    assert cli.trainer.global_step == 3
    assert [batch["name"] for batch in cli.model.seen] == [list("3401"), ["2"]]


def test_other_splits_get_the_codes_of_the_training_labels(tmp_path):
    train, val = (
        TensorDict(batch_size=[3]).set("y", labels, spec=Spec("categorical"))
        for labels in (["a", "b", "c"], ["b", "d", "c"])
    )
    paths = [tmp_path / "train.safetensors", tmp_path / "val.safetensors"]
    train.save(paths[0])
    val.save(paths[1])
    for splits in ((train, val), paths, (train, paths[1])):
        (batch,) = DataModule(*splits, batch_size=3).val_dataloader()
        assert (batch["y"].tolist(), batch.decode("y")) == ([1, 3, 2], ["b", "d", "c"])
    with pytest.warns(UserWarning, match="other codes"):
        DataModule(train, Loader(val, 3)).val_dataloader()
