"""The Pandera adapter with nothing but its extra."""

import importlib.util

from tdinterop import TensorDict
from tdinterop.adapters.pandera import infer_schema, invalid_rows, validate


def test_rows_are_checked_without_pandas():
    assert importlib.util.find_spec("pandas") is None
    td = TensorDict(x=[1.0, 2.0], name=["a", "a"], batch_size=[2])
    schema = infer_schema(td[:1])
    assert invalid_rows(td, schema).tolist() == [False, True]
    assert validate(td[:1], schema)["x"].tolist() == [1]
