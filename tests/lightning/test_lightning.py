"""The stock Lightning Trainer and Fabric."""

import lightning
import pytest
import torch
from batches import check, each_form, each_kind, each_ndim, make, row_ids
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size, warning_cache
from processes import Processes
from torch import nn
from torch.utils.data import DataLoader

from tdinterop import TensorDict, cat

pytestmark = [
    pytest.mark.filterwarnings("error:Trying to infer the `batch_size`"),
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
]


@pytest.fixture(autouse=True)
def _fresh_warnings():
    warning_cache.clear()  # Lightning gives each warning only once.


@pytest.fixture(scope="module")
def processes():
    with Processes(2) as started:
        yield started


class Regression(lightning.LightningModule):
    """Overrides no hook that moves, casts or sizes a batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)
        self.received = []

    def training_step(self, batch, index):
        self.received.append(batch)
        self.log("train_id", batch["ids"].float().mean(), on_step=False, on_epoch=True)
        return (self.layer(batch["x"] / 16) - batch["parts"]["size"] / 16).square().mean()

    def validation_step(self, batch, index):
        self.log("id", batch["ids"].float().mean(), sync_dist=self.trainer.world_size > 1)

    def predict_step(self, batch, index):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Echo(nn.Module):
    def forward(self, batch):
        self.received = batch
        return batch


def trainer(**options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def as_dicts(data):
    return [{"x": r["x"], "ids": r["ids"], "parts": {"size": r["parts", "size"]}} for r in data]


@each_form
@each_ndim
@each_kind
class TestOneProcess:
    def test_a_move_reaches_every_tensor(self, form, ndim, kind):
        ids = row_ids(4, ndim)
        batch = make(ids, form, kind)
        check(move_data_to_device({"in": [batch]}, "cpu")["in"][0], ids, form, kind)
        moved = move_data_to_device(batch, "meta")
        assert type(moved) is type(batch)
        assert moved.batch_size == ids.shape
        keys = ["x", "ids", ("parts", "size"), *({kind} & {"ragged", "unbatched"})]
        assert {moved[key].device.type for key in keys} == {"meta"}
        check(batch, ids, form, kind)

    def test_the_batch_size_is_inferred_with_no_warning(self, form, ndim, kind):
        assert extract_batch_size(make(row_ids(16, ndim), form, kind)) == 16
        assert not warning_cache

    def test_fit_learns_what_it_learns_from_dicts(self, form, ndim, kind):
        data, ours, plain = make(row_ids(10, ndim), form, kind), Regression(), Regression()
        trainer().fit(ours, DataLoader(data, 4), DataLoader(data, 4))
        trainer().fit(plain, DataLoader(as_dicts(data), 4), DataLoader(as_dicts(data), 4))
        assert not torch.equal(ours.layer.weight, Regression().layer.weight)
        assert torch.equal(ours.layer.weight, plain.layer.weight)
        for batch, ids in zip(ours.received, row_ids(10, ndim).split(4), strict=True):
            check(batch, ids, form, kind)

    def test_epoch_means_weigh_an_uneven_last_batch(self, form, ndim, kind):
        ids, fitted = row_ids(10, ndim), trainer()
        loader, mean = DataLoader(make(ids, form, kind), 4), ids.float().mean().item()
        fitted.fit(Regression(), loader, loader)
        assert fitted.callback_metrics["train_id"].item() == pytest.approx(mean)
        assert fitted.validate(Regression(), loader, verbose=False) == [{"id": pytest.approx(mean)}]

    def test_predict_returns_containers(self, form, ndim, kind):
        ids = row_ids(10, ndim)
        batches = trainer().predict(Regression(), DataLoader(make(ids, form, kind), 4))
        check(cat(batches), ids, form, kind)

    def test_bf16_true_casts_only_the_floats(self, form, ndim, kind):
        ids, model = row_ids(6, ndim), Regression()
        data = make(ids, form, kind)
        trainer(precision="bf16-true", limit_val_batches=0).fit(model, DataLoader(data, 4))
        for batch, part in zip(model.received, ids.split(4), strict=True):
            check(batch, part, form, kind, torch.bfloat16, ragged_dtype=torch.float32)
        check(data, ids, form, kind)

    @pytest.mark.parametrize(
        ("precision", "dtype"),
        [("bf16-true", torch.bfloat16), ("bf16-mixed", torch.bfloat16), ("64-true", torch.float64)],
    )
    def test_fabric_casts_inputs_and_outputs(self, form, ndim, kind, precision, dtype):
        ids, model = row_ids(4, ndim), Echo()
        batch = make(ids, form, kind)
        out = lightning.Fabric(accelerator="cpu", precision=precision).setup_module(model)(batch)
        check(model.received, ids, form, kind, dtype, ragged_dtype=torch.float32)
        check(out, ids, form, kind)
        check(batch, ids, form, kind)

    def test_gradients_flow_through_fabrics_casts(self, form, ndim, kind):
        batch = make(row_ids(4, ndim), form, kind)
        x = batch["x"].requires_grad_()
        fabric = lightning.Fabric(accelerator="cpu", precision="bf16-true")
        fabric.backward(fabric.setup_module(Echo())(batch.replace(x=3 * x))["x"].sum())
        assert torch.equal(x.grad, torch.full_like(x, 3))

    def test_fabric_loads_batches(self, form, ndim, kind):
        ids, fabric = row_ids(5, ndim), lightning.Fabric(accelerator="cpu")
        loader = fabric.setup_dataloaders(DataLoader(make(ids, form, kind), 2))
        for batch, part in zip(loader, ids.split(2), strict=True):
            check(batch, part, form, kind)


def test_a_cast_keeps_dim_names_and_the_device():
    batch = TensorDict(x=torch.ones(2, 3), batch_size=[2], names=["row"], device="cpu")
    out = lightning.Fabric(accelerator="cpu", precision="bf16-true").setup_module(Echo())(batch)
    assert (out.names, out.device) == (["row"], torch.device("cpu"))


@each_form
@pytest.mark.parametrize("kind", ["strings", "ragged"])
def test_a_batch_with_no_dense_tensor_has_no_guessed_size(form, kind):
    batch = make(row_ids(5), form, kind).select(kind)
    with pytest.raises(Exception, match="could not infer the batch_size"):
        extract_batch_size(batch)


def launched_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric


def all_gather_adds_a_dim(rank, form, ndim, kind):
    ids = torch.stack([row_ids([0, 1, 2], ndim), row_ids([3, 4, 5], ndim)])
    out, expected = launched_fabric().all_gather(make(ids[rank], form, kind)), make(ids, form)
    assert type(out).__name__ == type(expected).__name__
    assert out.batch_size == ids.shape[:ndim]
    for key in ["x", "ids", ("parts", "size")]:
        assert torch.equal(out[key], expected[key])


def all_gather_refuses(rank, form, ndim, kind, rows):
    batch = make(row_ids(rows[rank], ndim), form, kind)
    with pytest.raises(RuntimeError, match=f"(?s){kind}.*all_gather"):
        launched_fabric().all_gather(batch)


def ddp_fit_agrees_with_dicts(rank, form, ndim):
    ids, ours, plain = row_ids(10, ndim), Regression(), Regression()
    data = make(ids, form, "strings")
    for model, dataset in [(plain, as_dicts(data)), (ours, data)]:
        fitted = trainer(devices=2, strategy="ddp")
        fitted.fit(model, DataLoader(dataset, 2), DataLoader(dataset, 2))
        assert fitted.callback_metrics["id"].item() == pytest.approx(ids.float().mean().item())
    assert torch.equal(ours.layer.weight, plain.layer.weight)
    for batch, expected in zip(ours.received, plain.received, strict=True):
        check(batch, expected["ids"], form, "strings")
    return [i for batch in ours.received for i in batch["ids"].flatten().tolist()]


@each_form
@each_ndim
class TestTwoProcesses:
    def test_all_gather_puts_the_ranks_first(self, processes, form, ndim):
        processes.run(all_gather_adds_a_dim, form, ndim, "tensors")

    # Two rows on two ranks: the gathered tensors still start with the batch size.
    @pytest.mark.parametrize("kind", ["strings", "unbatched", "whole"])
    @pytest.mark.parametrize("rows", [[[0, 1], [2, 3]], [[0, 1, 2], [3, 4, 5]]], ids=["2", "3"])
    def test_all_gather_refuses_other_kinds(self, processes, form, ndim, kind, rows):
        processes.run(all_gather_refuses, form, ndim, kind, rows)

    def test_all_gather_refuses_ragged_rows(self, processes, form, ndim):
        processes.run(all_gather_refuses, form, ndim, "ragged", [[0, 1, 2], [5, 8, 11]])

    def test_ddp_shards_the_rows_and_learns_the_same(self, processes, form, ndim):
        first, second = processes.run(ddp_fit_agrees_with_dicts, form, ndim)
        assert sorted(first + second) == list(range(10 * ndim))
