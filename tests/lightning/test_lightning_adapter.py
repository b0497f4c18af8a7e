"""The Lightning adapter, in one process and under DDP in two."""

import pickle
import subprocess
import sys

import described
import hiding
import lightning
import pytest
import torch
from batches import Stream, check, container, each_form, each_kind, each_ndim, make, row_ids
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_helpers import is_overridden
from manual import ROOT, run_page
from processes import Processes
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

from tdinterop import RaggedTensor, TensorCollection, TensorDict, UnbatchedTensor, cat, distributed
from tdinterop.adapters.lightning import BatchHooks, DataModule, Fabric, predict
from tdinterop.testing import assert_close

pytestmark = [
    pytest.mark.filterwarnings("error:Trying to infer the `batch_size`"),
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


class Model(BatchHooks, lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)
        self.received = []

    def forward(self, batch):
        self.received.append(batch)
        return batch

    def training_step(self, batch, index):
        self.log("train", self(batch)["ids"].float().mean(), on_epoch=True, sync_dist=True)
        return self.layer(batch["x"] / 16).square().mean()

    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("id", self(batch)["ids"].float().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, index, dataloader_idx=0):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Names(Model):
    """For batches with no dense tensor, whose size Lightning cannot infer."""

    def mean(self, batch):
        while not isinstance(batch, TensorDict):
            batch = batch["a"] if isinstance(batch, dict) else batch[0]
        return sum(int(text[4:]) for text in batch["strings"]) / len(batch)

    def training_step(self, batch, index):
        self.log_dict({"train": self.mean(batch)}, on_epoch=True)
        return self.layer.weight.sum()

    def validation_step(self, batch, index, dataloader_idx=0):
        self.log("id", self.mean(batch))

    test_step = validation_step


def names(rows):
    return make(row_ids(rows), "TensorDict", "strings").select("strings")


def trainer(**options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    defaults = dict.fromkeys(quiet, False) | {"max_epochs": 1, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", **defaults | options)


def ddp(**options):
    return trainer(devices=2, strategy="ddp", **options)


def metrics(fitted):
    return {name: value.item() for name, value in fitted.callback_metrics.items()}


class TestLogging:
    @pytest.mark.parametrize("wrap", [lambda b: b, lambda b: (b, b), lambda b: {"a": [b]}])
    def test_every_loop_weighs_batches_by_their_rows(self, wrap):
        rows, fitted = names(10), trainer()
        data = DataModule(rows, rows, rows, batch_size=4, collate_fn=wrap)
        fitted.fit(Names(), data)
        assert metrics(fitted)["train_epoch"] == pytest.approx(4.5)
        assert metrics(fitted)["id"] == pytest.approx(4.5)
        assert fitted.test(Names(), data, verbose=False) == [{"id": 4.5}]

    def test_each_of_several_loaders_has_its_own_mean(self):
        data = DataModule(val={"a": names(10), "b": names(5)}, batch_size=4)
        results = trainer().validate(Names(), data, verbose=False)
        assert results == [{"id/dataloader_idx_0": 4.5}, {"id/dataloader_idx_1": 2}]

    def test_the_size_is_that_after_the_users_own_hooks(self):
        class Filtering(Names):
            def on_after_batch_transfer(self, batch, dataloader_idx):
                return batch[1:]

            def on_validation_batch_start(self, batch, index):
                self.log("start", self.mean(batch))

        results = trainer().validate(Filtering(), DataLoader(names(6), 4), verbose=False)
        assert results == [{"id": 2.75, "start": 2.75}]

    def test_an_explicit_size_wins(self):
        class Explicit(Names):
            def validation_step(self, batch, index):
                self.log("id", self.mean(batch), False, batch_size=1)

        assert trainer().validate(Explicit(), DataLoader(names(6), 4), verbose=False) == [{"id": 3}]

    def test_containers_of_different_lengths_warn(self):
        with pytest.warns(UserWarning, match=r"\[4, 2\] rows.*batch_size="):
            trainer().validate(Names(), DataLoader([0], collate_fn=lambda _: (names(4), names(2))))

    def test_plain_batches_are_left_to_lightning(self):
        rows = [{"ids": torch.tensor(i), "x": torch.ones(3)} for i in range(10)]
        model = Model()
        results = trainer(precision="64-true").validate(model, DataLoader(rows, 4), verbose=False)
        assert results == [{"id": 4.5}]
        assert (type(model.received[0]), model.received[0]["x"].dtype) == (dict, torch.float64)

    @each_form
    def test_log_dict_takes_a_container(self, form):
        class Means(Model):
            def validation_step(self, batch, index):
                self.log_dict(batch.select("ids", "parts").mean())

        loader = DataLoader(make(row_ids(10), form), 4)
        results = trainer().validate(Means(), loader, verbose=False)
        assert results == [pytest.approx({"ids": 4.5, "parts/size": -4.75})]

    @pytest.mark.parametrize("key", ["strings", "x"])
    def test_log_dict_names_what_is_no_number(self, key):
        with pytest.raises(ValueError, match=f"entry '{key}': expected one number"):
            Model().log_dict(make(row_ids(2), "TensorDict", "strings").select(key))

    def test_fabric_logs_a_container(self, tmp_path):
        logger = CSVLogger(tmp_path)
        Fabric(accelerator="cpu", loggers=logger).log_dict(TensorDict(a={"b": 2.0}), step=3)
        assert logger.experiment.metrics == [{"a/b": 2, "step": 3}]


@each_form
@each_kind
class TestCasts:
    @pytest.mark.parametrize(
        ("precision", "dtype"), [("bf16-true", torch.bfloat16), ("64-true", torch.float64)]
    )
    def test_the_trainer_reaches_every_float(self, form, kind, precision, dtype):
        ids, model = row_ids(4), Model()
        data = make(ids, form, kind)
        trainer(precision=precision).fit(model, DataModule(data, batch_size=4, shuffle=False))
        check(model.received[0], ids, form, kind, dtype)
        check(data, ids, form, kind)

    @pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
    @pytest.mark.parametrize("fabric", [Fabric, lightning.Fabric], ids=["ours", "stock"])
    def test_fabric_reaches_every_float_both_ways(self, form, kind, precision, fabric):
        ids, model = row_ids(4, 2), Model()
        wrapped = fabric(accelerator="cpu", precision=precision).setup(model)
        check(wrapped(make(ids, form, kind)), ids, form, kind)
        check(model.received[0], ids, form, kind, torch.bfloat16)


def test_fabric_casts_for_any_module_and_pickles():
    fabric = Fabric(accelerator="cpu", precision="bf16-true")
    plugin, ids = pickle.loads(pickle.dumps(fabric.strategy.precision)), row_ids(3)
    cast = plugin.convert_input([make(ids, "TensorDict", "ragged")])
    check(cast[0], ids, "TensorDict", "ragged", torch.bfloat16)
    check(fabric.setup_module(nn.Identity())(cast[0]), ids, "TensorDict", "ragged")


class TestDataModule:
    @pytest.mark.parametrize("source", [lambda rows: rows, list, Stream])
    def test_only_training_shuffles_and_drops_rows(self, source):
        torch.manual_seed(0)
        ids = row_ids(30)
        rows = source(make(ids, "TensorClass", "ragged"))
        data = DataModule(rows, rows, batch_size=4, drop_last=True)
        check(cat(list(data.val_dataloader())), ids, "TensorClass", "ragged")
        seen = cat(list(data.train_dataloader()))["ids"].tolist()
        assert len(set(seen)) == 28
        assert (seen == sorted(seen)) == (source is Stream)

    def test_a_missing_split_is_not_defined(self):
        fitted, data = trainer(), DataModule(names(4))
        fitted.fit(Names(), data)
        assert "id" not in metrics(fitted)
        assert is_overridden("train_dataloader", data)
        assert not is_overridden("test_dataloader", data)

    def test_a_subclass_may_load_its_splits_late(self):
        class Late(DataModule):
            def setup(self, stage):
                self.val = names(5)

        assert trainer().validate(Names(), Late(batch_size=2), verbose=False) == [{"id": 2}]

    def test_a_container_needs_rows(self):
        with pytest.raises(ValueError, match="train=, got a container with no batch dims"):
            DataModule(TensorDict(x=torch.ones(3)))

    def test_the_batch_size_finder_sets_its_size(self, tmp_path):
        data, fitted = DataModule(names(60), names(60)), trainer(default_root_dir=tmp_path)
        found = Tuner(fitted).scale_batch_size(Names(), datamodule=data, max_trials=3)
        assert found == data.batch_size == len(next(iter(data.train_dataloader()))) > 2
        fitted.fit(Names(), data)
        assert metrics(fitted)["id"] == pytest.approx(29.5)


class Returning(Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def predict_step(self, batch, index):
        return self.function(batch)


class TestPredict:
    data = make(row_ids(7), "TensorDict", "strings")

    def test_a_shuffle_is_undone_and_the_result_is_writable(self):
        fitted = trainer()
        out = predict(fitted, Model(), DataLoader(self.data, 3, shuffle=True, drop_last=True))
        assert_close(out, self.data)
        assert not out["x"].is_inference()
        assert not any("Collector" in type(callback).__name__ for callback in fitted.callbacks)

    @pytest.mark.filterwarnings("ignore:Couldn't infer the batch indices")
    def test_several_loaders_and_streams(self):
        data = DataModule(predict={"a": self.data, "b": Stream(self.data[:4])}, batch_size=3)
        first, second = predict(trainer(), Model(), data)
        assert_close(first, self.data)
        assert_close(second, self.data[:4])

    def test_dicts_of_uneven_widths_become_ragged(self):
        model = Returning(lambda batch: {"y": batch["x"][:, : len(batch)], "s": batch["strings"]})
        out = predict(trainer(), model, DataLoader(self.data, 3))
        assert out["y"].lengths.tolist() == [3] * 6 + [1]
        assert out["s"] == self.data["strings"]

    def test_rows_that_become_ragged_keep_the_name_of_their_dim(self):
        model = Returning(lambda batch: batch.replace(x=batch["x"][:, : len(batch)]))
        out = predict(trainer(), model, DataLoader(self.data.rename("row"), 3))
        assert (out["x"].lengths.tolist(), out.names) == ([3] * 6 + [1], ["row"])

    def test_a_limit_gives_the_first_rows(self):
        out = predict(trainer(limit_predict_batches=1), Model(), DataLoader(self.data, 3))
        assert_close(out, self.data[:3])

    @pytest.mark.parametrize(
        ("function", "options", "message"),
        [
            (lambda batch: batch["x"], {}, "got Tensor"),
            (lambda batch: batch[:1], {}, "each row of its batch of 3"),
            (lambda batch: batch, {"sampler": [0, 2]}, "all 7 rows of the dataset, got 2"),
            (lambda batch: batch, {"num_workers": 2, "in_order": False}, "in_order=False"),
        ],
    )
    def test_what_cannot_be_aligned_is_refused(self, function, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            predict(trainer(), Returning(function), DataLoader(self.data, 3, **options))

    def test_spawned_processes_hand_the_result_back(self, tmp_path):
        script = tmp_path / "spawning.py"
        script.write_text(SPAWNING)
        subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=180)


SPAWNING = """
import lightning, torch
from tdinterop import TensorDict
from tdinterop.adapters.lightning import BatchHooks, DataModule, predict

class Echo(BatchHooks):
    def forward(self, batch):
        return batch

if __name__ == "__main__":
    data = TensorDict(r=[torch.ones(i) for i in range(5)], s=list("abcde"), batch_size=[5])
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", precision="64-true", logger=False
    )
    out = predict(trainer, Echo(), DataModule(predict=data, batch_size=2))
    assert (out["s"], out["r"].dtype) == (data["s"], torch.float64)
"""


@each_form
@each_kind
def test_all_gather_adds_no_dim_on_one_device(form, kind):
    ids, model = row_ids(3), Model()
    model.trainer = trainer()
    for host in [model, Fabric(accelerator="cpu")]:
        check(host.all_gather(make(ids, form, kind)), ids, form, kind)


class Gathering(Model):
    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.gathered.append(self.all_gather(batch).reshape(-1))


def a_whole_run(rank, form, kind):
    """Two ranks with 2 rows a step do what one does with 4; the tail of 10 rows is uneven."""
    results = []
    for fitted, size in [(trainer(), 4), (ddp(), 2)]:
        model, data = Gathering(), make(row_ids(10), form, kind)
        model.gathered = []
        sampler = DistributedSampler(data, fitted.num_devices, rank * (size == 2), shuffle=False)
        fitted.fit(model, DataModule(data, data, batch_size=size, sampler=sampler))
        means, rows = metrics(fitted), cat(model.gathered)
        assert (means["train_epoch"], means["id"]) == pytest.approx((4.5, 4.5))
        check(rows[rows["ids"].argsort()], row_ids(10), form, kind)
        results.append(model.layer.weight)
    assert not torch.equal(results[0], Model().layer.weight)
    torch.testing.assert_close(*results)


def evaluation_counts_each_row_once(rank, form, kind):
    for rows in [11, 9, 3]:  # With 9, the last batch of one rank would hold only padding.
        model, ids = Model(), row_ids(rows)
        data = DataModule(test=make(ids, form, kind), batch_size=4)
        assert ddp().test(model, data, verbose=False) == [{"id": pytest.approx((rows - 1) / 2)}]
        assert len(model.received) == -(-rows // 8)
        seen = distributed.all_gather(cat(model.received))
        check(seen[seen["ids"].argsort()], ids, form, kind)


def predictions_are_in_order(rank, form, kind):
    for ndim in [1, 2]:
        ids = row_ids(9, ndim)
        data = make(ids, form, kind)
        for sampler in [None, DistributedSampler(data, shuffle=True)]:
            check(predict(ddp(), Model(), DataLoader(data, 4, sampler=sampler)), ids, form, kind)


def launched(fabric=Fabric, **options):
    started = fabric(accelerator="cpu", devices=2, strategy="ddp", **options)
    started.launch()
    return started


def fabric_gathers(rank, form, kind, ndim):
    ids = torch.stack([row_ids([0, 1], ndim), row_ids([2, 5], ndim)])
    model = Model()
    launched(lightning.Fabric).setup(model)
    for host in [launched(), model]:
        for sync_grads in [False, True]:
            data = {"batch": make(ids[rank], form, kind), "rank": rank}
            out = host.all_gather(data, sync_grads=sync_grads)
            check(out["batch"], ids, form, kind)
            assert out["rank"].tolist() == [0, 1]


def fabric_reduces(rank, form, kind):
    data = make(row_ids(3), form, kind).exclude("ids")
    assert_close(launched().all_reduce(data * (1 + 2 * rank)), data * 2)
    assert_close(launched().all_reduce(data.clone(), reduce_op=None), data * 2)


def fabric_casts_for_a_step_method(rank):
    ids, model = row_ids(3), Model()
    wrapped = launched(precision="64-true").setup(model)
    check(wrapped.predict_step(make(ids, "TensorDict", "ragged"), 0), ids, "TensorDict", "ragged")
    check(model.received[0], ids, "TensorDict", "ragged", torch.float64)


def gradients_cross_ranks(rank):
    x, row, shared = (torch.ones(size, requires_grad=True) for size in [(1, 2), rank + 1, 3])
    batch = container("TensorDict", [1], x=x, r=[row], u=UnbatchedTensor(shared))
    out = launched().all_gather(batch, sync_grads=True)
    ((out["x"].sum() + out["r"].padded().sum() + out["u"].sum()) * (rank + 1)).backward()
    assert x.grad.tolist() == [[3, 3]]
    assert row.grad.tolist() == [3] * (rank + 1)
    assert shared.grad.tolist() == [rank + 1] * 3


def mistakes_raise_on_both(rank):
    with pytest.raises(RuntimeError, match=r"tdinterop\.distributed\.all_gather"):
        launched().all_gather(names(2 + rank))
    with pytest.raises(ValueError, match="each row of its batch"):
        predict(ddp(), Returning(lambda batch: batch[rank:]), DataLoader(names(6), 2))
    with pytest.raises(ValueError, match="which rows each rank gets"):
        predict(ddp(), Model(), DataLoader(Stream(names(6)), 2))


def plain_batches_have_exact_means(rank):
    data = make(row_ids(11), "TensorDict").select("ids")
    module = DataModule(val=data, batch_size=4, collate_fn=lambda batch: batch.to_dict())
    assert ddp().validate(Model(), module, verbose=False) == [{"id": 5}]


class TestTwoProcesses:
    @each_form
    @each_kind
    @pytest.mark.parametrize(
        "run",
        [a_whole_run, evaluation_counts_each_row_once, predictions_are_in_order, fabric_reduces],
    )
    def test_results_equal_those_of_one_process(self, processes, run, form, kind):
        processes.run(run, form, kind)

    @each_form
    @each_kind
    @each_ndim
    def test_all_gather_puts_the_ranks_first(self, processes, form, kind, ndim):
        processes.run(fabric_gathers, form, kind, ndim)

    @pytest.mark.parametrize(
        "run",
        [
            fabric_casts_for_a_step_method,
            gradients_cross_ranks,
            mistakes_raise_on_both,
            plain_batches_have_exact_means,
        ],
    )
    def test_edge_cases(self, processes, run):
        processes.run(run)


def test_the_manual_runs(tmp_path):
    assert run_page(ROOT / "docs" / "adapters" / "lightning.md", tmp_path) == []


def keeps_specs_and_nulls(rank):
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", precision="64-true")
    fabric.launch()
    ids = torch.arange(6).view(2, 3)
    cast = fabric.strategy.precision.convert_input(described.make(ids[rank]))
    assert cast["point"].dtype == torch.float64
    described.check(fabric.all_gather(cast, sync_grads=True), ids)


def test_casts_and_all_gather_keep_specs_and_nulls(processes):
    processes.run(keeps_specs_and_nulls)


def test_a_list_is_rows_or_datasets_and_never_a_guess():
    data = TensorDict(x=torch.arange(4), batch_size=[4])
    with pytest.raises(ValueError, match="pass a dict"):
        DataModule(val=[data, data])
    assert len(DataModule(val=list(data)).val_dataloader()) == 4
    loaders = DataModule(val=(Subset(data, [0]), Subset(data, [1, 2]))).val_dataloader()
    assert [[batch["x"].item() for batch in loader] for loader in loaders] == [[0], [1, 2]]


def uses_fields_that_hide_methods(rank, devices):
    def make(ids):
        ids = torch.as_tensor(ids)
        x, ragged = ids[:, None].expand(-1, 3).float(), [torch.ones(i % 3) for i in ids]
        return hiding.make(ids, ids=ids, x=x, ragged=RaggedTensor.from_list(ragged))

    def start(**options):
        return ddp(**options) if devices > 1 else trainer(**options)

    rows, model = make(range(7)), Model()
    data = DataModule(rows, rows, predict=rows, batch_size=3)
    assert_close(predict(start(), model, data), rows)
    fitted = start(precision="64-true")
    fitted.fit(model, data)
    assert metrics(fitted)["id"] == pytest.approx(3)
    assert model.received[-1].inner.column.dtype == torch.float64
    everyone = model.all_gather(make([rank + 1]), sync_grads=True)
    assert_close(TensorCollection.reshape(everyone, -1), make(range(1, devices + 1)))


def test_fields_may_hide_methods(processes):
    uses_fields_that_hide_methods(0, 1)
    processes.run(uses_fields_that_hide_methods, 2)


def test_fabric_takes_fields_that_hide_methods(tmp_path):
    logger = lightning.fabric.loggers.CSVLogger(tmp_path)
    fabric, td = Fabric(accelerator="cpu", loggers=logger), hiding.make([0])
    assert_close(fabric.all_reduce(fabric.to_device(td)), td)
    fabric.log_dict(td)
    assert logger.experiment.metrics[0]["inner/mean"] == td.inner.mean
