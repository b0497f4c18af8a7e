"""A shuffled, padded epoch over a wrapped Dataset, against its torch format.

That format is much slower once torchvision has been imported, which it is not here.
"""

import tracemalloc
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import torch
from growth import SLACK, seconds
from harness import Case, Figure
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tdinterop import Collator
from tdinterop.adapters.datasets import _wrappers, from_dataset, wrap_dataset

ROWS = 8192


def make(rows):
    rng = np.random.default_rng(0)
    ends = np.concatenate([[0], rng.integers(8, 129, rows).cumsum()]).astype(np.int32)
    features = datasets.Features(
        input_ids=datasets.List(datasets.Value("int64")),
        floats=datasets.List(datasets.Value("float32"), length=32),
        label=datasets.ClassLabel(names=["a", "b", "c"]),
        text=datasets.Value("string"),
    )
    columns = [
        pa.ListArray.from_arrays(ends, rng.integers(1, 30000, ends[-1])),
        pa.FixedSizeListArray.from_arrays(rng.random(rows * 32, np.float32), 32),
        rng.integers(0, 3, rows),
        [f"row {n}" for n in range(rows)],
    ]
    return datasets.Dataset(pa.table(columns, schema=features.arrow_schema))


def pad(samples):
    return {
        "input_ids": pad_sequence([s["input_ids"] for s in samples], batch_first=True),
        "floats": torch.stack([s["floats"] for s in samples]),
        "label": torch.stack([s["label"] for s in samples]),
        "text": [s["text"] for s in samples],
    }


def loader(dataset, collate_fn):
    order = torch.Generator().manual_seed(0)
    return DataLoader(dataset, 64, shuffle=True, generator=order, collate_fn=collate_fn)


def ours(ds):
    return loader(wrap_dataset(ds), Collator(pad={"input_ids": 0}))


def ours_unheld(ds):
    """The path that a data set over 128 MiB takes."""
    with mock.patch.object(_wrappers, "_HELD_BYTES", 0):
        return ours(ds)


def stock(ds):
    return loader(ds.with_format("torch"), pad)


def epoch(make_loader, ds):
    """Making the loader is timed too, since wrapping converts a data set of this size."""
    return lambda: sum(1 for _ in make_loader(ds))


def same(batches, dicts):
    for batch, expected in zip(batches, dicts, strict=True):
        assert batch["text"] == expected.pop("text")
        torch.testing.assert_close({key: batch[key] for key in expected}, expected)


def peak(fn):
    """Imports copy through NumPy, whose memory tracemalloc sees."""
    tracemalloc.start()
    fn()
    size = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return size


def datasets_epoch():
    """Batches of 64 rows: 8 to 128 token ids, 32 floats, a label and a string."""
    small, large = make(ROWS), make(10 * ROWS)
    same(ours(small), stock(small))
    others = {"the torch format": epoch(stock, small)}
    targets = dict.fromkeys(others, 1 / 6)
    yield Case("an epoch of 8,192 rows", epoch(ours, small), others, targets, rounds=7)
    same(ours_unheld(small), stock(small))
    yield Case("  read batch by batch", epoch(ours_unheld, small), others, targets, rounds=7)
    chats = small.add_column("messages", [[{"role": "user", "content": "hi"}]] * ROWS)
    others = {"the torch format": epoch(stock, chats)}
    targets = dict.fromkeys(others, 1 / 6)
    yield Case("  beside a column of dicts", epoch(ours, chats), others, targets, rounds=7)
    works = {
        "epoch": lambda ds: epoch(ours, ds),
        "from_dataset": lambda ds: lambda: from_dataset(ds),
    }
    for name, work in works.items():
        ratio = seconds(work(large)) / seconds(work(small))
        yield Figure(f"{name}, 10x rows: time", ratio, "x", 10 * SLACK)
        yield Figure(f"{name}, 10x rows: memory", peak(work(large)) / peak(work(small)), "x", 12)


GROUPS = {"datasets": datasets_epoch}
