"""Core operations against tensordict, and against a loop over a nested dict."""

import functools
import os
import statistics
import subprocess
import sys

import numpy as np
import tensordict
import torch
from harness import Case, Figure, same

import tdinterop

ROWS = 256


def nested_dict():
    """16 float tensors of shape (256, 8) in 4 nested nodes."""
    return {f"n{i}": {f"t{j}": torch.randn(ROWS, 8) for j in range(4)} for i in range(4)}


def loop(fn, tree):
    return {k: loop(fn, v) if isinstance(v, dict) else fn(v) for k, v in tree.items()}


def loop_join(fn, trees):
    out = {}
    for key, value in trees[0].items():
        column = [tree[key] for tree in trees]
        out[key] = loop_join(fn, column) if isinstance(value, dict) else fn(column)
    return out


def loop_unbind(tree):
    columns = [loop_unbind(v) if isinstance(v, dict) else v.unbind(0) for v in tree.values()]
    return [dict(zip(tree, row, strict=True)) for row in zip(*columns, strict=True)]


def tensors():
    data = nested_dict()
    ours, theirs = tdinterop.TensorDict(data, [ROWS]), tensordict.TensorDict(data, [ROWS])
    picks, mask = torch.randperm(ROWS)[:64], torch.rand(ROWS) < 0.5
    our_rows, their_rows = ours[:64].unbind(0), theirs[:64].unbind(0)
    dict_rows = loop_unbind(data)[:64]

    def case(name, fn, by_hand):
        target = 1 if name in ("tensor index", "mask index") else 1.3
        others = {"the loop": by_hand, "tensordict": lambda: fn(theirs)}
        return Case(name, lambda: fn(ours), others, {"the loop": target}, same)

    def rows(td):
        return our_rows if td is ours else their_rows

    for name, index in [("int", 3), ("slice", slice(8, 72)), ("tensor", picks), ("mask", mask)]:
        yield case(
            f"{name} index", lambda td, i=index: td[i], lambda i=index: loop(lambda t: t[i], data)
        )
    yield case(
        "reshape",
        lambda td: td.reshape(16, 16),
        lambda: loop(lambda t: t.reshape(16, 16, *t.shape[1:]), data),
    )
    yield case("unbind", lambda td: td.unbind(0), lambda: loop_unbind(data))
    yield case(
        "stack of 64 rows",
        lambda td: torch.stack(rows(td)),
        lambda: loop_join(torch.stack, dict_rows),
    )
    yield case("cat", lambda td: torch.cat([td, td]), lambda: loop_join(torch.cat, [data, data]))
    yield case("clone", lambda td: td.clone(), lambda: loop(torch.clone, data))
    yield case("apply", lambda td: td.apply(lambda t: t + 1), lambda: loop(lambda t: t + 1, data))
    yield Case(
        "construction",
        lambda: tdinterop.TensorDict(data, [ROWS]),
        {"tensordict": lambda: tensordict.TensorDict(data, [ROWS])},
        {"tensordict": 0.5},
        same,
    )


def strings():
    def same_strings(ours, theirs):
        assert ours["s"] == list(theirs["s"])

    column, order = [f"row {i}" for i in range(ROWS)], torch.randperm(ROWS)
    for beside, data in [("1 tensor", {"x": torch.randn(ROWS, 8)}), ("16 tensors", nested_dict())]:
        build_ours = functools.partial(tdinterop.TensorDict, {**data, "s": column}, [ROWS])
        build_theirs = functools.partial(tensordict.TensorDict, {**data, "s": column}, [ROWS])
        for name, index in [("shuffle", order), ("take 64", order[:64])]:
            yield Case(
                f"256 strings, {beside}: {name}",
                functools.partial(build_ours().__getitem__, index),
                {"tensordict": functools.partial(build_theirs().__getitem__, index)},
                {"tensordict": 1 / 10},
                same_strings,
            )
        others, targets = {"tensordict": build_theirs}, {"tensordict": 1 / 30}
        yield Case(f"256 strings, {beside}: build", build_ours, others, targets, same_strings)

    def same_column(td, array):
        assert td["s"] == array.tolist()

    many = [f"row {i}" for i in range(1_000_000)]
    order = torch.randperm(len(many))
    big, array = tdinterop.TensorDict(s=many, batch_size=[len(many)]), np.array(many, dtype=object)
    yield Case(
        "a million strings: build",
        lambda: tdinterop.TensorDict(s=many, batch_size=[len(many)]),
        {"NumPy": lambda: np.array(many, dtype=object)},
        {"NumPy": 1},
        same_column,
        rounds=5,
    )
    yield Case(
        "a million strings: shuffle",
        lambda: big[order],
        {"NumPy": lambda: array[order.numpy()]},
        {"NumPy": 1},
        same_column,
        rounds=5,
    )


def imports():
    script = "import time, torch; t = time.time(); import {}; print(time.time() - t)"
    # An installed package has its bytecode cached.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    for name, limit in [("tdinterop", 0.1), ("tensordict", None)]:
        command = [sys.executable, "-c", script.format(name)]
        seconds = [float(subprocess.check_output(command, env=env)) for _ in range(5)]
        yield Figure(f"import {name}, after torch", statistics.median(seconds), "s", limit)


GROUPS = {"tensors": tensors, "strings": strings, "imports": imports}
