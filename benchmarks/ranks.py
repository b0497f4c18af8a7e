"""Timing two contenders on two gloo processes."""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import Figure


def _on_rank(rank, prepare, folder, results):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path(folder, "rendezvous").as_uri(), rank=rank, world_size=2)
    contenders, seconds = prepare(), [[], []]
    for _ in range(40):  # A fixed count, since the ranks must make the same calls.
        for fn, times in zip(contenders, seconds, strict=True):
            start = time.perf_counter()
            for _ in range(10):
                fn()
            times.append((time.perf_counter() - start) / 10)
    if rank == 0:
        results.put(seconds)
    dist.destroy_process_group()


def on_two_ranks(prepare, name, other, limit):
    """`prepare` runs on each rank, and returns our function and the other's."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (prepare, folder, results), nprocs=2)
    ours, theirs = results.get()
    for label, pick in [("best", min), ("median", statistics.median)]:
        yield Figure(f"{name}, {label}", pick(ours) * 1e3, "ms")
        yield Figure(f"  its time over {other}", pick(ours) / pick(theirs), "", limit)
