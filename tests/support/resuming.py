"""A small job whose weights depend on the order of its rows, for runs that are killed."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tdinterop import TensorDict
from tdinterop.data import Loader

ROWS = 13  # Two ranks with batches of 3 take 3 steps, of 3 + 3, 2 + 2 and 2 + 1 rows.


def rows():
    ids = torch.arange(ROWS)
    tokens = [torch.ones(1 + n * 5 % 7) for n in range(ROWS)]
    return TensorDict(id=ids, x=ids[:, None] / ROWS, tokens=tokens, batch_size=[ROWS])


def loader(size=3, **options):
    return Loader(rows(), size, **{"shuffle": True} | options)


def out_of_order():
    """Loaders that give the rows in every order that `predict` must undo."""
    by_tokens = loader(None, max_tokens=14, length="tokens")
    return [loader(shuffle=False), loader(), by_tokens, loader(world_size=1)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = nn.Linear(1, 1), []

    def forward(self, batch):
        if self.training:
            self.seen.append(batch["id"].tolist())
        return (self.layer(batch["x"]) - batch["x"].square()).square().mean()

    def outcome(self):
        return self.seen, [parameter.item() for parameter in self.parameters()]


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def check_killed_and_resumed(processes, job, folder):
    """`job(rank, folder, mode)` trains 3 epochs. "killed" saves after step 4 and dies in step 6."""
    whole = processes.run(job, folder / "whole", "whole")
    for epoch in range(3):
        steps = [ids for seen, _ in whole for ids in seen[3 * epoch : 3 * epoch + 3]]
        assert sorted(row for ids in steps for row in ids) == list(range(ROWS))
    assert whole[0][0][:3] != whole[0][0][3:6]
    with pytest.raises(AssertionError, match="the process died"):
        processes.run(job, folder, "killed")
    assert processes.run(job, folder, "resumed") == [(seen[4:], end) for seen, end in whole]
