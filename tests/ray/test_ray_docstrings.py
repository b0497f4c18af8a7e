"""Each public name describes its arguments and its errors, and has an example that runs."""

import pyarrow as pa
import pytest
import ray.data
from docstrings import faults, public, run_examples

from tdinterop import TensorDict
from tdinterop.adapters import ray as adapter
from tdinterop.adapters.ray import from_ray, iter_batches, map_batches, shared, write_dataset

NAMES = public(adapter)
WIDE = TensorDict(x=[[1, 2]], batch_size=[1])


@pytest.mark.parametrize(
    ("name", "value", "module", "owner"), NAMES, ids=[each[0] for each in NAMES]
)
def test_help(name, value, module, owner, tmp_path):
    assert faults(value, module, owner) == []
    report = run_examples(name, value, module, tmp_path)
    assert not report, report


@pytest.fixture(scope="module")
def numbers_and_text():
    return ray.data.from_arrow([pa.table({"x": [1]}), pa.table({"x": ["a"]})])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda ds: from_ray(WIDE), TypeError, "expected a ray.data.Dataset"),
        (lambda ds: from_ray(ds, like={}), TypeError, "a container as like"),
        (from_ray, RuntimeError, "'x'"),
        (lambda ds: from_ray(ds, like=WIDE), RuntimeError, "'x'"),
        (lambda ds: iter_batches(WIDE, 1), TypeError, "expected a ray.data.Dataset"),
        (lambda ds: iter_batches(ds, 0), ValueError, "a positive batch_size"),
        (lambda ds: list(iter_batches(ds, 1)), RuntimeError, "'x'"),
        (lambda ds: map_batches(ds, None), TypeError, "a function or a class"),
        (lambda ds: map_batches(ds, len, batch_format="numpy"), TypeError, "Leave out"),
        (lambda ds: write_dataset(ds, "a", mode="add"), ValueError, "expected the mode"),
        (lambda ds: write_dataset(ds, "a", shard_bytes=0), ValueError, "shard_bytes"),
        (shared, TypeError, "expected a container"),
    ],
)
def test_errors_have_the_classes_that_help_names(
    call, error, message, numbers_and_text, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        call(numbers_and_text)
