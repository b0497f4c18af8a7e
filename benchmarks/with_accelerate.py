"""A training step and gather_for_metrics under Accelerate, against plain dicts."""

import accelerate
import torch
from harness import Case
from ranks import on_two_ranks
from torch import nn
from torch.utils.data import DataLoader

from tdinterop import TensorDict
from tdinterop.adapters.accelerate import Accelerator

ROWS, STEPS = 64, 16


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
        )

    def forward(self, batch):
        return nn.functional.cross_entropy(self.layers(batch["x"]), batch["y"])


def epoch(cls, batches, dispatch):
    """The batches are made beforehand, so that a container gains nothing by collating faster."""
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    host, model = cls(cpu=True, dataloader_config=config), Classifier()
    loader = DataLoader(batches, 1, collate_fn=lambda items: items[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model, optimizer, loader = host.prepare(model, optimizer, loader)

    def run():
        for batch in loader:
            loss = model(batch)
            host.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return run


def accelerate_step():
    dicts = [{"x": torch.randn(ROWS, 256), "y": torch.randint(10, [ROWS])} for _ in range(STEPS)]
    containers = [TensorDict(batch, [ROWS]) for batch in dicts]
    for label, dispatch in [("", False), (", dispatched", True)]:
        yield Case(
            f"{STEPS} training steps{label}",
            epoch(Accelerator, containers, dispatch),
            {"dict": epoch(accelerate.Accelerator, dicts, dispatch)},
            {"dict": 1.03},
            torch.testing.assert_close,
            rounds=30,
        )


def gatherers():
    ours, stock = Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    data = {f"k{i}": torch.randn(ROWS, 16) for i in range(32)}
    td = TensorDict(data, [ROWS])
    contenders = [lambda: ours.gather_for_metrics(td), lambda: stock.gather_for_metrics(data)]
    gathered, expected = (fn() for fn in contenders)
    assert len(gathered) == 2 * ROWS
    torch.testing.assert_close(gathered.to_dict(), expected, rtol=0, atol=0)
    return contenders


def accelerate_gather():
    return on_two_ranks(gatherers, "gather_for_metrics, 32 keys", "the stock call's", 1 / 3)


GROUPS = {fn.__name__: fn for fn in (accelerate_step, accelerate_gather)}
