"""A table of 8 floats, a string and a category, into a container and back."""

import tracemalloc

import numpy as np
import pandas as pd
import tensordict
import torch
from growth import SLACK, seconds
from harness import Case, Figure

from tdinterop.adapters.pandas import from_pandas, to_pandas

ROWS = 200_000
FLOATS = [f"x{i}" for i in range(8)]


def table(rows):
    rng = np.random.default_rng(0)
    df = pd.DataFrame({name: rng.random(rows) for name in FLOATS})
    df["name"] = [f"row {i}" for i in range(rows)]
    df["kind"] = pd.Categorical.from_codes(rng.integers(5, size=rows), list("abcde"))
    return df


def by_hand(df):
    columns = {name: torch.from_numpy(df[name].to_numpy(copy=True)) for name in FLOATS}
    columns["name"] = df["name"].to_numpy().tolist()
    columns["kind"] = torch.from_numpy(df["kind"].array.codes.astype("int64"))
    return columns


def same_columns(td, columns):
    assert td["name"] == columns.pop("name")
    assert all(torch.equal(td[name], tensor) for name, tensor in columns.items())


def same_frames(ours, theirs):
    """tensordict keeps neither the strings nor the labels, so those are held against the source."""
    pd.testing.assert_frame_equal(ours[FLOATS], theirs[FLOATS])
    pd.testing.assert_frame_equal(ours, table(ROWS))


def peak_bytes(fn):
    """tracemalloc sees NumPy's arrays, which the tensors lie in, but not Arrow's strings."""
    tracemalloc.start()
    fn()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def conversions():
    df = table(ROWS)
    td, theirs = from_pandas(df), tensordict.TensorDict.from_pandas(df)
    yield Case(
        "from_pandas",
        lambda: from_pandas(df),
        {"by hand": lambda: by_hand(df)},
        {"by hand": 1.5},
        same_columns,
    )
    yield Case(
        "to_pandas",
        lambda: to_pandas(td),
        {"tensordict": theirs.to_pandas},
        {"tensordict": 1 / 30},
        same_frames,
        rounds=3,
    )

    long_df = table(10 * ROWS)
    long_td = from_pandas(long_df)
    for name, short, long in [
        ("from_pandas", lambda: from_pandas(df), lambda: from_pandas(long_df)),
        ("to_pandas", lambda: to_pandas(td), lambda: to_pandas(long_td)),
    ]:
        yield Figure(f"{name}, time at 10x rows", seconds(long) / seconds(short), "x", 10 * SLACK)
        yield Figure(f"{name}, memory at 10x rows", peak_bytes(long) / peak_bytes(short), "x", 11)


GROUPS = {"pandas": conversions}
