"""Ray Data with containers against Ray's own batches, and reading from the object store."""

import functools
import importlib
import pathlib
import resource
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from harness import Case, Figure, same

from tdinterop import TensorDict

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
local_ray = importlib.import_module("local_ray")  # Before Ray.
ray = importlib.import_module("ray")
adapter = importlib.import_module("tdinterop.adapters.ray")

BLOCKS, ROWS = 20, 10_000


def blocks():
    """Eight columns of numbers, and a tensor of 32 floats a row."""
    rng = np.random.default_rng(0)
    columns = {f"n{i}": rng.random(ROWS, "float32") for i in range(8)}
    columns["x"] = ray.data.extensions.ArrowTensorArray.from_numpy(rng.random((ROWS, 32), "f"))
    return ray.data.from_arrow([pa.table(columns)] * BLOCKS)


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20


def writing():
    """First, since a peak never falls."""

    def write(count):
        wide = adapter.map_batches(
            ray.data.range(count * ROWS, override_num_blocks=count),
            lambda td: td.set("x", torch.ones(len(td), 256)),
        )
        with tempfile.TemporaryDirectory() as folder:
            assert len(adapter.write_dataset(wide, folder)) == count * ROWS
        return peak()

    before = write(4)
    yield Figure("driver's growth from writing 40 MB to 400 MB", write(40) - before, "MB", limit=20)


def batches():
    ds = blocks()

    def on_container(td):
        return td.set("sum", td["n0"] + td["n1"])

    def on_table(table):
        return table.append_column("sum", pc.add(table["n0"], table["n1"]))

    def ours(size):
        return adapter.map_batches(ds, on_container, batch_size=size).materialize().count()

    def theirs(size):
        mapped = ds.map_batches(on_table, batch_format="pyarrow", batch_size=size)
        return mapped.materialize().count()

    for name, size in [("map_batches, 20 blocks of 10,000 rows", None), ("  by batch_size", ROWS)]:
        yield Case(
            name,
            functools.partial(ours, size),
            {"Arrow batches": functools.partial(theirs, size)},
            {"Arrow batches": 1.3},
            check=same,
            rounds=5,
        )

    def rows_in(batches):
        return sum(len(batch["x"]) for batch in batches)

    yield Case(
        "iter_batches, 200,000 rows by 256",
        lambda: rows_in(adapter.iter_batches(ds, 256)),
        {"iter_torch_batches": lambda: rows_in(ds.iter_torch_batches(batch_size=256))},
        {"iter_torch_batches": 1},
        check=same,
        rounds=3,
    )


def store():
    def rows(megabytes):
        count = megabytes * 1000
        return TensorDict(x=torch.ones(count, 248), id=torch.arange(count), batch_size=[count])

    large, small = ray.put(adapter.shared(rows(70))), ray.put(adapter.shared(rows(1)))
    copied = ray.put(rows(70))
    before, kept = resident(), ray.get(large)
    yield Figure("memory for a shared read of 70 MB", resident() - before, "MB", limit=1)
    assert len(kept) == 70_000
    others = {"1 MB": lambda: ray.get(small), "a copy": lambda: ray.get(copied)}
    yield Case("a shared read of 70 MB", lambda: ray.get(large), others, {"1 MB": 1.5}, rounds=5)


def on_a_cluster():
    with local_ray.local_cluster(object_store_memory=2**30):
        for group in writing, batches, store:
            yield from group()


GROUPS = {"Ray": on_a_cluster}
