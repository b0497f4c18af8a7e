"""Feeding a training loop, against the code that people write with no container."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensordict
import torch
from harness import Case, same
from tokenizers import Tokenizer, models
from torch.utils.data import default_collate
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast
from travel import columns, epoch, same_batch

import tdinterop

ROWS = 8192


class DictDataset:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return {key: tensor[index] for key, tensor in self.data.items()}


def collating():
    tensors = [DictDataset(columns(32, 1))[0] for _ in range(64)]
    mixed = [
        {"image": torch.randn(3, 8, 8), "x": np.ones(4), "label": i, "meta": {"id": torch.ones(2)}}
        for i in range(64)
    ]
    for name, samples in [("32 tensors", tensors), ("tensors, arrays and ints", mixed)]:
        others = {"default_collate": lambda samples=samples: default_collate(samples)}
        ours = lambda samples=samples: tdinterop.collate(samples)  # noqa: E731
        yield Case(f"collate 64 dicts of {name}", ours, others, {"default_collate": 1}, same)
    rows = [tdinterop.TensorDict(sample) for sample in tensors]
    yield Case(
        "collate 64 containers of 32 tensors",
        lambda: tdinterop.collate(rows),
        {"default_collate": lambda: default_collate(tensors)},
        {"default_collate": 1},
        same,
    )


def epochs():
    data = columns(32, ROWS)
    td = tdinterop.TensorDict(data, [ROWS])
    for workers, target in [(0, 10), (1, 15)]:
        yield Case(
            f"epoch from memory, {workers} workers",
            epoch(td, workers),
            {"a dict dataset": epoch(DictDataset(data), workers)},
            {"a dict dataset": 1 / target},
            same,
            rounds=5,
        )
    with tempfile.TemporaryDirectory() as folder:
        td.save(Path(folder, "ours"))
        tensordict.TensorDict(data, [ROWS]).memmap(Path(folder, "theirs"))
        theirs = tensordict.TensorDict.load_memmap(Path(folder, "theirs"))
        yield Case(
            "epoch from a mapped file",
            epoch(tdinterop.load(Path(folder, "ours"))),
            {"tensordict": epoch(theirs, collate_fn=same_batch)},
            {"tensordict": 1 / 2},
            same,
            rounds=5,
        )


def ragged():
    rng = np.random.default_rng(0)
    samples = [{"input_ids": rng.integers(1, 999, n).tolist()} for n in rng.integers(8, 128, 64)]
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    stock = DataCollatorWithPadding(
        PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    )
    collator = tdinterop.Collator(pad={"input_ids": 0}, mask={"input_ids": "attention_mask"})
    gathered = tdinterop.collate(samples)
    for name, given in [("lists", samples), ("a container", gathered)]:
        yield Case(
            f"pad 64 token rows from {name}",
            lambda given=given: collator(given),
            {"DataCollatorWithPadding": lambda: stock(samples)},
            {"DataCollatorWithPadding": 1 / 5},
            lambda ours, theirs: same(ours.to(torch.int64), theirs),
        )

    lengths = rng.integers(1, 64, 200_000)
    values, order = rng.integers(999, size=lengths.sum()), rng.permutation(len(lengths))
    array = pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), values)
    rows = tdinterop.RaggedTensor.from_values(torch.from_numpy(values), torch.from_numpy(lengths))
    td, index = tdinterop.TensorDict(ids=rows, batch_size=[len(lengths)]), torch.from_numpy(order)
    yield Case(
        "shuffle 200,000 ragged rows",
        lambda: td[index],
        {"Arrow's take": lambda: array.take(order)},
        {"Arrow's take": 2},
        lambda ours, theirs: same(ours["ids"].values(), torch.tensor(theirs.flatten().to_numpy())),
        rounds=7,
    )


def gpu():
    if not torch.cuda.is_available():
        print("  not run: there is no GPU")
        return
    yield from moving(torch.device("cuda"))


def moving(device, width=2048):
    data = columns(32, 64)
    td = tdinterop.TensorDict(data, [64])

    def waited(result):
        torch.accelerator.synchronize()
        return result

    def one_by_one():
        return {key: t.pin_memory().to(device, non_blocking=True) for key, t in data.items()}

    def together():
        return td.pin_memory().to(device, non_blocking=True)

    yield Case(
        "pin and move 32 keys",
        lambda: waited(together()),
        {"one copy a tensor": lambda: waited(one_by_one())},
        {"one copy a tensor": 1 / 3},
        same,
    )

    # An idle device makes a wait free. With work queued, the host should prepare the next batch
    # meanwhile, and a wait makes the two take turns.
    weight = torch.randn(width, width, device=device)

    def steps(feed):
        for _ in range(16):
            batch = feed()
            torch.mm(weight, weight)
        return waited(batch)

    there, rows = td.to(device), torch.randperm(64)
    plain = dict(there.items())

    def index_each():
        index = rows.to(device, non_blocking=True)
        return {key: tensor[index] for key, tensor in plain.items()}

    feeds = {"pin and move": (together, one_by_one), "shuffle": (lambda: there[rows], index_each)}
    for name, (ours, theirs) in feeds.items():
        yield Case(
            f"{name} 32 keys behind queued compute",
            lambda ours=ours: steps(ours),
            {"a dict that never waits": lambda theirs=theirs: steps(theirs)},
            {"a dict that never waits": 1.1},
            same,
        )


GROUPS = {fn.__name__: fn for fn in (collating, epochs, ragged, gpu)}
