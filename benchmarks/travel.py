"""Loaders, pickles, collectives and files."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import tensordict
import torch
import torch.distributed as dist
from core import ROWS, nested_dict
from harness import Case, Figure, measure, same
from ranks import on_two_ranks
from torch.utils.data import DataLoader

import tdinterop


def columns(keys, rows):
    return {f"k{i}": torch.randn(rows, 16) for i in range(keys)}


def same_batch(batch):
    return batch


def epoch(dataset, workers=0, collate_fn=None):
    """A function that reads a shuffled epoch, the same each time, and gives its last batch."""
    generator = torch.Generator()
    sampler = torch.utils.data.RandomSampler(dataset, generator=generator)
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate_fn}
    loader = DataLoader(dataset, 64, sampler=sampler, **options)

    def read():
        generator.manual_seed(0)
        for batch in loader:  # noqa: B007
            pass
        return batch

    return read


def loaders():
    """A shuffled epoch over 8,192 rows of 32 keys of 16 floats."""
    data = columns(32, 8192)

    ours, theirs = tdinterop.TensorDict(data, [8192]), tensordict.TensorDict(data, [8192])
    for workers, target in [(0, 2), (1, 10)]:
        for label, fns in [("", (None, None)), (", collate_fn", (tdinterop.collate, same_batch))]:
            yield Case(
                f"epoch, {workers} workers{label}",
                epoch(ours, workers, fns[0]),
                {"tensordict": epoch(theirs, workers, fns[1])},
                {"tensordict": 1 / target},
                same,
                rounds=5,
            )


def pickles():
    data = nested_dict()
    ours, theirs = tdinterop.TensorDict(data, [ROWS]), tensordict.TensorDict(data, [ROWS])
    yield Case(
        "pickle round trip, 16 tensors",
        lambda: pickle.loads(pickle.dumps(ours)),
        {"tensordict": lambda: pickle.loads(pickle.dumps(theirs))},
        {"tensordict": 1 / 5},
        same,
    )


def gatherers():
    data = columns(32, 64)
    td = tdinterop.TensorDict(data, [64])

    def key_by_key():
        out = {}
        for key, tensor in data.items():
            parts = [torch.empty_like(tensor) for _ in range(2)]
            dist.all_gather(parts, tensor)
            out[key] = torch.cat(parts)
        return out

    contenders = [lambda: tdinterop.distributed.all_gather(td), key_by_key]
    same(*[fn() for fn in contenders])
    return contenders


def collectives():
    return on_two_ranks(gatherers, "all_gather of 32 keys", "one collective a key", 1 / 5)


def save_durably(data, path):
    safetensors.torch.save_file(data, f"{path}.tmp")
    with open(f"{path}.tmp", "rb") as file:
        os.fsync(file.fileno())
    os.replace(f"{path}.tmp", path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def files():
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, data = Path(folder, "ours"), Path(folder, "theirs"), columns(500, 256)
        td, target = tdinterop.TensorDict(data, [256]), {"safetensors": 1.5}
        others = {"safetensors": lambda: save_durably(data, theirs)}
        yield Case("save 500 tensors", lambda: td.save(ours), others, target)

        def same_file(loaded, plain):
            same(loaded, {key: plain[key] for key in data})

        others = {"safetensors": lambda: safetensors.torch.load_file(theirs)}
        yield Case("load 500 tensors", lambda: tdinterop.load(ours), others, target, same_file)

        strings = [f"row number {i}" for i in range(1_000_000)]
        td = tdinterop.TensorDict(s=strings, batch_size=[len(strings)])
        for name, fn in [
            ("save a million strings", lambda: td.save(ours)),
            ("load and read them all", lambda: tdinterop.load(ours)["s"]),
        ]:
            yield Figure(name, measure(Case(name, fn, rounds=3))["ours"], "s", 1)
        assert tdinterop.load(ours)["s"] == strings


# Each runs in a new process, and prints how far its peak of resident memory rose.
PEAK = """
import sys, torch, tdinterop
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
def batches(count):
    for i in range(count):
        names = [f"row {{i}}.{{j}}" for j in range(4096)]
        yield tdinterop.TensorDict(x=torch.full((4096, 128), 1.0 * i), s=names, batch_size=[4096])
path, before = sys.argv[1], peak()
{}
print(peak() - before)
"""


def memory():
    if sys.platform != "linux":
        return
    with tempfile.TemporaryDirectory() as folder:

        def growth(code):
            command = [sys.executable, "-c", PEAK.format(code), f"{folder}/file"]
            return float(subprocess.check_output(command))

        for count in (100, 1000):
            grown = growth(f"tdinterop.save_batches(batches({count}), path, progress=False)")
            yield Figure(f"save_batches of {count * 2.15 / 1000:.1f} GB", grown, "MB")
        read = "b = tdinterop.load(path)[{}]; b['x'].sum(); assert len(b['s']) == 64"
        yield Figure("load it, read 64 rows in a run", growth(read.format("9000:9064")), "MB", 100)
        shuffled = read.format("torch.randint(4096000, (64,))")
        yield Figure("load it, read 64 random rows", growth(shuffled), "MB", 100)


GROUPS = {fn.__name__: fn for fn in (loaders, pickles, collectives, files, memory)}
