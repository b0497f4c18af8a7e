"""The Arrow adapter with nothing but its extra."""

import importlib.util

import pyarrow as pa

from tdinterop.adapters.arrow import from_arrow, to_arrow


def test_a_table_comes_back_without_pandas_or_polars():
    assert not any(map(importlib.util.find_spec, ["pandas", "polars"]))
    table = pa.table(
        {"n": [1, None], "s": ["a", None], "l": [[1, None], []], "o": [{"k": 1}, None]}
    )
    assert to_arrow(from_arrow(table)[[1, 0]]).equals(table.take([1, 0]))
