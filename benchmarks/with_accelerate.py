"""A training step and gather_for_metrics under Accelerate, against plain dicts."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist
from harness import Case, Figure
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


def gather_on_rank(rank, folder, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "rendezvous").as_uri(), rank=rank, world_size=2)
    ours, stock = Accelerator(cpu=True), accelerate.Accelerator(cpu=True)
    data = {f"k{i}": torch.randn(ROWS, 16) for i in range(32)}
    td = TensorDict(data, [ROWS])
    contenders = [lambda: ours.gather_for_metrics(td), lambda: stock.gather_for_metrics(data)]
    gathered, expected = (fn() for fn in contenders)
    assert len(gathered) == 2 * ROWS
    torch.testing.assert_close(gathered.to_dict(), expected, rtol=0, atol=0)
    seconds = [[], []]
    for _ in range(20):  # A fixed count, since the ranks must make the same calls.
        for number, fn in enumerate(contenders):
            start = time.perf_counter()
            for _ in range(5):
                fn()
            seconds[number].append((time.perf_counter() - start) / 5)
    if rank == 0:
        results.put(seconds)
    dist.destroy_process_group()


def accelerate_gather():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(gather_on_rank, (folder, results), nprocs=2)
    ours, theirs = results.get()
    for label, pick in [("best", min), ("median", statistics.median)]:
        yield Figure(f"gather_for_metrics, 32 keys, {label}", pick(ours) * 1e3, "ms")
        yield Figure("  its time over the stock call's", pick(ours) / pick(theirs), "", 1 / 3)


GROUPS = {fn.__name__: fn for fn in (accelerate_step, accelerate_gather)}
