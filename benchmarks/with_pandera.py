"""Validation, against Pandera's own back end on tensordict."""

import pandera.tensordict as pa
import tensordict
import torch
from growth import SLACK, seconds
from harness import Case, Figure
from pandera import Check

from tdinterop import TensorDict
from tdinterop.adapters.pandera import invalid_rows

ROWS = 200_000
SCHEMA = pa.TensorDictSchema(
    {
        "features": pa.Tensor(torch.float32, (None, 8), Check.in_range(-100, 100)),
        "weight": pa.Tensor(torch.float32, (None,), Check.ge(0)),
        "label": pa.Tensor(torch.int64, (None,), Check.isin([0, 1, 2])),
        ("next", "reward"): pa.Tensor(torch.float32, (None,), Check.le(1)),
    },
    batch_size=(None,),
)


def table(cls, rows):
    torch.manual_seed(0)
    entries = {"features": torch.randn(rows, 8), "weight": torch.rand(rows)}
    entries |= {"label": torch.randint(3, [rows]), "next": {"reward": torch.rand(rows)}}
    return cls(entries, [rows])


def same(ours, theirs):
    torch.testing.assert_close(ours.to_dict(), theirs.to_dict())


def against_tensordict(rows):
    ours, theirs = table(TensorDict, rows), table(tensordict.TensorDict, rows)
    return Case(
        f"validate {rows:,} rows",
        lambda: SCHEMA.validate(ours),
        {"tensordict": lambda: SCHEMA.validate(theirs)},
        {"tensordict": 1.0},
        same,
        rounds=7,
    )


def growth(name, work):
    small, large = table(TensorDict, ROWS), table(TensorDict, 10 * ROWS)
    for td in (small, large):
        td["weight"][::100] = -1 if work is invalid_rows else 1
    ratio = seconds(lambda: work(large, SCHEMA)) / seconds(lambda: work(small, SCHEMA))
    return Figure(f"{name}, 10 times the rows", ratio, "x", 10 * SLACK)


def allocated(work, rows):
    """The bytes that torch allocates in one call."""
    td = table(TensorDict, rows)
    td["weight"][::100] = -1 if work is invalid_rows else 1
    with torch.profiler.profile(profile_memory=True) as profile:
        work(td, SCHEMA)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def pandera_validate():
    for rows in (64, 8192, ROWS):
        yield against_tensordict(rows)
    works = {"validate": lambda td, schema: schema.validate(td), "invalid_rows": invalid_rows}
    for name, work in works.items():
        yield growth(name, work)
        ratio = allocated(work, 10 * ROWS) / allocated(work, ROWS)
        yield Figure(f"{name}, bytes allocated", ratio, "x", 11)


GROUPS = {fn.__name__: fn for fn in (pandera_validate,)}
