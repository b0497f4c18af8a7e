"""A table with specs and masks, against the same numbers as plain tensors."""

import numpy as np
import pandas as pd
import torch
from harness import Case, same
from torch.utils.data import DataLoader

import tdinterop
from tdinterop import TensorDict

ROWS, BATCH = 65_536, 256


def tables(labels, rows=ROWS):
    """12 floats, 12 categoricals and 4 nullable ints, with their specs and masks and without."""
    rng, names = np.random.default_rng(0), [f"label {i}" for i in range(labels)]
    columns = {f"f{i}": rng.random(rows) for i in range(12)}
    for i in range(12):
        columns[f"c{i}"] = pd.Categorical.from_codes(rng.integers(labels, size=rows), names)
    for i in range(4):
        columns[f"n{i}"] = pd.arrays.IntegerArray(np.arange(rows), rng.random(rows) < 0.1)
    table = TensorDict.from_pandas(pd.DataFrame(columns))
    return table, TensorDict(table.to_dict(), [rows])


def operations():
    table, plain = tables(10, 4096)
    picks = torch.randperm(len(table))[:BATCH]
    work = {
        "index": lambda td, batch: td[picks],
        "slice": lambda td, batch: td[100 : 100 + BATCH],
        "cat": lambda td, batch: tdinterop.cat([batch, batch]),
        "clone": lambda td, batch: batch.clone(),
    }
    ours, theirs = (table, table[picks]), (plain, plain[picks])
    for name, fn in work.items():
        others = {"plain tensors": lambda fn=fn: fn(*theirs)}
        yield Case(
            f"28 columns: {name}", lambda fn=fn: fn(*ours), others, {"plain tensors": 1.6}, same
        )


def conforming():
    table, _ = tables(10, BATCH)
    schema, keys = table[:0], list(table.keys())

    def by_hand():
        for key in keys:
            own, model = table[key], schema[key]
            assert (own.dtype, own.shape[1:]) == (model.dtype, model.shape[1:])
            assert table.spec(key) == schema.spec(key)
        return table.copy()

    others = {"a copy and a check": by_hand}
    yield Case(
        "28 columns that fit", lambda: table.conform(schema), others, dict.fromkeys(others, 1), same
    )


def labels():
    def epoch(td):
        loader = DataLoader(td, BATCH, num_workers=1, collate_fn=tdinterop.collate)
        return lambda: sum(map(len, loader))

    (many, plain), (few, _) = tables(50_000), tables(10)
    others = {"plain tensors": epoch(plain)}
    yield Case("50,000 labels: an epoch", epoch(many), others, {"plain tensors": 2}, same, rounds=5)

    def write(td):
        return lambda: td.__setitem__(3, {"c0": "label 7"})

    yield Case(
        "50,000 labels: write one", write(many), {"10 labels": write(few)}, {"10 labels": 1.5}
    )


GROUPS = {"specs and masks": operations, "conform": conforming, "many labels": labels}
