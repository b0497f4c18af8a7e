"""Training on a device under Lightning, Accelerate and the Trainer, against a plain CPU loop."""

import warnings

import accelerate
import batches
import lightning
import pytest
import torch
import transformers
from devices import CPU, DEVICE, IS_CUDA, waits
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader

import tdinterop
from tdinterop.adapters.accelerate import Accelerator
from tdinterop.adapters.lightning import BatchHooks, DataModule, Fabric, predict
from tdinterop.adapters.transformers import Trainer
from tdinterop.data import Loader

pytestmark = pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")
IDS, RATE = batches.row_ids(7), 0.01
ours_and_stock = pytest.mark.parametrize("ours", [True, False], ids=["adapter", "stock"])


def data(kind="strings"):
    return batches.make(IDS, "TensorDict", kind)


def loader(kind="strings"):
    return DataLoader(data(kind), 3, pin_memory=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 1)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean(), "logits": self.layer(x)}


def check_trained(net, received, kind):
    expected = Net()
    optimizer = torch.optim.SGD(expected.parameters(), RATE)
    for batch, ids in zip(received, IDS.split(3), strict=True):
        assert (batch["x"].device, batch["parts", "size"].device) == (DEVICE, DEVICE)
        assert kind != "ragged" or batch["ragged"].device == DEVICE
        batches.check(batch.cpu(), ids, "TensorDict", kind)
        optimizer.zero_grad()
        expected(batch["x"].cpu())["loss"].backward()
        optimizer.step()
    torch.testing.assert_close(net.layer.weight.cpu(), expected.layer.weight)


def check_fed_without_a_wait(prepared):
    received = []
    assert waits(lambda: received.extend(prepared)) == []
    assert {batch.device for batch in received} == {DEVICE}
    batches.check(tdinterop.cat(received).cpu(), IDS, "TensorDict", "ragged")


class AnyDevice(CPUAccelerator):
    """Lightning does not know the stand-in, and needs no more than this to use it."""

    def setup_device(self, device):
        pass


def lightning_trainer():
    return lightning.Trainer(
        accelerator="cuda" if IS_CUDA else AnyDevice(),
        strategy=SingleDeviceStrategy(DEVICE),
        devices=1,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class Stock(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.received = Net(), []

    def training_step(self, batch):
        self.received.append(batch)
        self.log("id", batch["ids"].float().mean(), on_epoch=True)
        return self.net(batch["x"])["loss"]

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


class Hooked(BatchHooks, Stock):
    pass


class TestLightning:
    @batches.each_kind
    @ours_and_stock
    def test_fit(self, ours, kind):
        model, trainer = Hooked() if ours else Stock(), lightning_trainer()
        trainer.fit(model, loader(kind))
        check_trained(model.net, model.received, kind)
        assert trainer.callback_metrics["id_epoch"].item() == pytest.approx(3)

    @ours_and_stock
    @pytest.mark.parametrize("device", [None, DEVICE], ids=["moved by Lightning", "by the Loader"])
    def test_a_loader(self, ours, device):
        model = Hooked() if ours else Stock()
        lightning_trainer().fit(model, Loader(data("ragged"), 3, device=device))
        check_trained(model.net, model.received, "ragged")
        shuffled = Loader(data("ragged"), 3, shuffle=True, device=device)
        batches.check(predict(lightning_trainer(), model, shuffled), IDS, "TensorDict", "ragged")

    def test_fabric_gives_a_loader_its_device(self):
        strategy = lightning.fabric.strategies.SingleDeviceStrategy(DEVICE)
        accelerator = "cuda" if IS_CUDA else FabricDevice()
        fabric = Fabric(accelerator=accelerator, strategy=strategy, devices=1)
        check_fed_without_a_wait(fabric.setup_dataloaders(Loader(data("ragged"), 3)))

    @batches.each_kind
    def test_predictions_come_back_to_the_cpu_with_no_warning_about_the_hook(self, kind):
        module = DataModule(predict=data(kind), batch_size=3, pin_memory=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "You have overridden")
            result = predict(lightning_trainer(), Hooked(), module)
        batches.check(result, IDS, "TensorDict", kind)

    @batches.each_kind
    @pytest.mark.parametrize("host", ["module", "fabric"])
    def test_a_pinned_batch_is_moved_without_a_wait_as_a_dict_is(self, host, kind):
        given = {"pair": (data(kind).pin_memory(), torch.ones(2).pin_memory())}
        if host == "fabric":
            strategy = lightning.fabric.strategies.SingleDeviceStrategy(DEVICE)
            accelerator = "cuda" if IS_CUDA else FabricDevice()
            move = Fabric(accelerator=accelerator, strategy=strategy, devices=1).to_device
        else:
            move = lambda batch: Hooked().transfer_batch_to_device(batch, DEVICE, 0)  # noqa: E731
        assert waits(lambda: move(given)) == []
        batch, tensor = move(given)["pair"]
        assert batch.device == tensor.device == DEVICE
        batches.check(batch.cpu(), IDS, "TensorDict", kind)

    def test_another_base_class_still_decides_what_moves(self):
        class Keeps(Stock):
            def transfer_batch_to_device(self, batch, device, dataloader_idx):
                return batch

        class Model(BatchHooks, Keeps):
            pass

        assert Model().transfer_batch_to_device(data(), DEVICE, 0)["x"].device == CPU


class FabricDevice(lightning.fabric.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


@pytest.fixture
def _accelerate_on_the_device(monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@pytest.mark.usefixtures("_accelerate_on_the_device")
class TestAccelerate:
    @batches.each_kind
    @ours_and_stock
    def test_a_loop(self, ours, kind):
        accelerator, net = Accelerator() if ours else accelerate.Accelerator(), Net().to(DEVICE)
        optimizer = torch.optim.SGD(net.parameters(), RATE)
        model, optimizer, prepared = accelerator.prepare(net, optimizer, loader(kind))
        received = []
        for batch in prepared:
            optimizer.zero_grad()
            accelerator.backward(model(batch["x"])["loss"])
            optimizer.step()
            received.append(accelerator.gather_for_metrics(batch) if ours else batch)
        check_trained(net, received, kind)

    def test_a_loader_gets_the_device(self):
        check_fed_without_a_wait(Accelerator().prepare(Loader(data("ragged"), 3)))

    @batches.each_kind
    @pytest.mark.parametrize("dispatch", [False, True], ids=["sharded", "dispatched"])
    def test_a_non_blocking_loader_does_not_wait(self, dispatch, kind):
        config = accelerate.DataLoaderConfiguration(non_blocking=True, dispatch_batches=dispatch)
        prepared, received = Accelerator(dataloader_config=config).prepare(loader(kind)), []
        assert waits(lambda: received.extend(prepared)) == []
        assert {batch.device for batch in received} == {DEVICE}
        batches.check(tdinterop.cat(received).cpu(), IDS, "TensorDict", kind)


@pytest.mark.usefixtures("_accelerate_on_the_device")
@batches.each_kind
@pytest.mark.parametrize(
    "source", [lambda rows: rows, lambda rows: Loader(rows, 3)], ids=["rows", "Loader"]
)
def test_the_trainer_trains_and_predicts(kind, source, tmp_path):
    received = []

    class Recording(Trainer):
        def compute_loss(self, model, inputs, *args, **options):
            received.append(inputs)
            return super().compute_loss(model, inputs, *args, **options)

        def _get_train_sampler(self, *args):
            return range(len(IDS))

    args = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=3,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="sgd",
        max_grad_norm=0,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    if args.n_gpu > 1:
        pytest.skip("the Trainer needs one process for each GPU. Set CUDA_VISIBLE_DEVICES")
    net = Net()
    trainer = Recording(
        net, args, train_dataset=source(data(kind)), data_collator=tdinterop.collate
    )
    trainer.train()
    check_trained(net, received, kind)
    logits = trainer.predict(source(data(kind))).predictions
    torch.testing.assert_close(torch.as_tensor(logits), net.cpu()(data()["x"])["logits"].detach())
