"""The pandas adapter with nothing but its extra."""

import importlib.util

import pandas as pd

from tdinterop.adapters.pandas import from_pandas, to_pandas


def test_a_frame_comes_back_without_pyarrow():
    assert importlib.util.find_spec("pyarrow") is None
    df = pd.DataFrame({"n": pd.array([1, None]), "s": ["a", None], "c": pd.Categorical(["x", "y"])})
    df["t"] = pd.date_range("2020", periods=2, tz="UTC")
    pd.testing.assert_frame_equal(to_pandas(from_pandas(df)[[1, 0]]), df.iloc[[1, 0]])
