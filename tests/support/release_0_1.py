"""The objects that release 0.1.0 stored in `DATA`, made afresh with public names alone.

The stored data names this module and its classes. Rename neither, and change no value.
"""

import dataclasses
import datetime as dt
import decimal
import fractions
import io
import pathlib
import pickle
import uuid
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tdinterop import (
    Collator,
    NonTensorData,
    NonTensorStack,
    RaggedTensor,
    RecordTensor,
    Spec,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    load,
)
from tdinterop.nn import TensorDictModule, TensorDictSequential
from tdinterop.record import ShapedTensor

DATA = pathlib.Path(__file__).parents[1] / "core" / "released" / "data"
T = torch.tensor


class Point(TensorClass):
    x: Tensor
    tag: list[str] | None = None
    absent: Tensor | None = None


class Scene(TensorClass):
    point: Point
    tokens: RaggedTensor
    title: str = "untitled"


class Tokens(TensorClass):
    ids: Tensor
    mask: Tensor
    spans: RaggedTensor


class Metres(Tensor):
    pass


class State(NamedTuple):
    position: object
    key: object
    gravity: object


@dataclasses.dataclass
class Body:
    mass: object
    name: str


# Containers


def dense():
    names = "bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64"
    names += " complex128 float8_e4m3fn"
    td = TensorDict({n: T([1, 0, 2]).to(getattr(torch, n)) for n in names.split()}, [3])
    td.update(strided=torch.arange(6).view(2, 3).T, empty=torch.ones(3, 0))
    return td.update({"a.b": T([1, 2, 3]), ("a", "b"): T([4, 5, 6]), "é/:": T([7, 8, 9])})


def ragged():
    td = TensorDict(
        tokens=RaggedTensor.from_list([T([1, 2, 3]), T([], dtype=torch.int64), T([4])]),
        points=[T([[1.0, 2.0]]), T([[3.0, 4.0], [5.0, 6.0]]), torch.ones(0, 2)],
        grids=[T([[1, 2, 3]]), T([[4], [5]]), T([[6, 7], [8, 9]])],
        alike=RaggedTensor.from_list([T([1]), T([2]), T([3])]),
        batch_size=[3],
    )
    rows, items = [T([1, 2]), T([3]), T([4, 5])], [T([True, False]), T([True]), T([False, True])]
    rows, items = RaggedTensor.from_list(rows), RaggedTensor.from_list(items)
    td.set("null_rows", rows, valid=T([True, False, True]))
    td.set("null_items", rows, valid=items)
    return td.set("null_both", rows, valid=(T([False, True, True]), items))


def values():
    """One value of each type that a file holds without pickle."""
    return [
        *(None, True, 7, 2**70, 0.5, float("inf"), 1j, "é", b"\xff", bytearray(b"a")),
        *([1, [2]], (1, "a"), {1}, frozenset([2]), {1: "a", "b": None}, range(1, 9, 2)),
        *(dt.date(2020, 2, 29), dt.time(1, 2, 3, 4), dt.timedelta(1, 2, 3)),
        dt.datetime(2020, 1, 2, 3, tzinfo=dt.timezone(dt.timedelta(hours=2))),
        *(decimal.Decimal("1.50"), uuid.UUID(int=5)),
        *(pathlib.PurePosixPath("a/b"), pathlib.PureWindowsPath("c:/d")),
        *(torch.Size([1, 2]), torch.float16, torch.device("cpu")),
        *(np.array([[1, 2]], "i2"), np.float32(1.5), np.dtype("M8[s]"), str),
    ]


def objects():
    return TensorDict(values=NonTensorStack.from_list(values(), [31]), batch_size=[31])


def columns():
    return TensorDict(
        text=["één", "", "three"],
        gaps=["a", None, "c"],
        mixed=NonTensorStack(1, ("a", 2.5), {"k": [None]}),
        batch_size=[3],
    )


def whole():
    return TensorDict(
        x=T([1, 2, 3]),
        title="for all",
        classes=NonTensorData(["cat", "dog", "fox"]),
        config=NonTensorData({"rate": 0.5}),
        weights=UnbatchedTensor(T([0.5, 1.5, 2.5])),
        loss=UnbatchedTensor(T(4.0)),
        batch_size=[3],
    )


def specs():
    return {
        "species": Spec("categorical", labels=["Adelie", "Gentoo"]),
        "size": Spec("categorical", labels=[10, 20], ordered=True),
        "seen": Spec("datetime", unit="s", zone="UTC"),
        "day": Spec("datetime", unit="D", calendar="proleptic_gregorian", role="coordinate"),
        "age": Spec("duration", unit="ms"),
        "month": Spec("period", unit="M"),
        "price": Spec("decimal", precision=5, scale=2),
        "key": Spec("prng_key", impl="threefry2x32"),
        "id": Spec(role="index", label=("id", 1), dtype="int32"),
        "features": Spec(
            dims=["feature"],
            columns=["a", "b"],
            attrs={"units": "K"},
            source={"mine": {"note": (1, 2)}, "storage": {"zlib": True}},
        ),
    }


def described():
    td, nat = TensorDict(batch_size=[3]), -(2**63)
    numbers = {
        "species": [1, 0, -1],
        "size": [0, 1, 1],
        "seen": [0, 60, nat],
        "day": [0, 1, 2],
        "age": [1000, nat, 1],
        "month": [600, 601, nat],
        "price": [150, -1, 0],
        "key": [[0, 1], [2, 3], [4, 5]],
        "id": [7, 8, 9],
        "features": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
    }
    for key, spec in specs().items():
        td.set(key, T(numbers[key]), spec=spec)
    td.set("tags", [T([0, 1]), T([1]), T([0])], spec=Spec("categorical", labels=["x", "y"]))
    td.set("name", ["a", "b", "c"], spec=Spec(role="index"))
    td.set("lat", UnbatchedTensor(T([5.0, -5.0])), spec=Spec(dims=["lat"], role="coordinate"))
    td.set("run", NonTensorData("control"), spec=Spec(attrs={"by": "us"}))
    return td.set_spec(Spec(attrs={"title": "described"}))


def masked():
    td, rows, pairs = TensorDict(batch_size=[3]), T([True, False, True]), torch.arange(6).view(3, 2)
    td.set("ints", T([1, 2, 3]), valid=rows).set("floats", T([1.0, 2.0, 3.0]), valid=rows)
    td.set("items", pairs, valid=pairs != 1).set("both", pairs, valid=(rows, pairs != 1))
    td.set("text", ["a", "b", "c"], valid=rows).set("full", T([1, 2, 3]), valid=T([True] * 3))
    return td.set("price", T([150, 1, 2]), spec=Spec("decimal", scale=2), valid=rows)


def nested():
    steps = TensorDict(v=torch.arange(6).view(3, 2), batch_size=[3, 2], names=["env", "time"])
    steps["word"] = [["a", "b"], ["c", "d"], ["e", "f"]]
    td = TensorDict(steps=steps, none={}, batch_size=[3], names=["env"])
    struct = TensorDict(a=T([1, 2, 3]), deep={"s": ["x", "y", "z"]}, batch_size=[3])
    return td.set("struct", struct, spec=Spec(attrs={"own": 1}), valid=T([True, False, True]))


def grid():
    rows = [[T([1]), T([2, 3])], [T([4, 5, 6]), T([7])]]
    td = TensorDict(x=T([[1, 2], [3, 4]]), batch_size=[2, 2], names=["env", None], device="cpu")
    return td.update(r=RaggedTensor.from_list(rows, [2, 2]), s=[["a", "b"], ["c", "d"]])


def tied():
    weight = T([[1.0], [2.0], [3.0]])
    return TensorDict(encoder=weight, decoder={"weight": weight}, batch_size=[3])


def scene():
    point = Point(x=T([1.0, 2.0, 3.0]), tag=["a", "b", "c"], batch_size=[3])
    return Scene(point=point, tokens=[T([1]), T([2, 3]), T([4])], title="day", batch_size=[3])


def every_kind():
    td = whole().select("x", "title", "weights").update(columns().select("text"))
    return td.update(ragged().select("tokens")).update(described().select("species"))


def needs_pickle():
    height = T([1.0, 2.0]).as_subclass(Metres)
    height.origin = "sea level"
    parts = NonTensorStack(fractions.Fraction(1, 3), fractions.Fraction(2, 3))
    return TensorDict(height=height, parts=parts, batch_size=[2])


CONTAINERS = {
    "dense": dense,
    "ragged": ragged,
    "objects": objects,
    "columns": columns,
    "whole": whole,
    "described": described,
    "masked": masked,
    "nested": nested,
    "grid": grid,
    "tied": tied,
    "scene": scene,
    "no_rows": lambda: every_kind()[:0],
    "one_row": lambda: every_kind()[2],
    "gathered": lambda: every_kind()[[2, 0, 2]],
    "needs_pickle": needs_pickle,
}


def batches():
    """Rows that become ragged, and labels that are united, only in the second batch."""
    for ids, text, label in ([[1, 2], [3, 4]], ["a", "b"], "x"), ([[5]], ["c"], "y"):
        td = TensorDict(ids=T(ids), text=text, title="stream", batch_size=[len(ids)])
        td.set("label", T([0] * len(ids)), spec=Spec("categorical", labels=[label]))
        yield td.set("first", T(ids)[:, 0], valid=T(ids)[:, 0] != 3)


def entries():
    td = every_kind()
    return {key: td.get(key) for key in ("tokens", "text", "title", "weights")}


def parameters():
    weight = nn.Parameter(T([1.0, 2.0]))
    return weight, TensorDict(weight=weight, leaf=T([3.0], requires_grad=True))


def collator():
    pad, mask = {"ids": -1}, {"ids": "mask"}
    return Collator(pad, mask, ["spans"], "left", 2, max_length=4, truncate=True, into=Tokens)


# Modules


def policy(weight=2.0):
    linear = nn.Linear(2, 1)
    nn.init.constant_(linear.weight, weight)
    nn.init.constant_(linear.bias, weight / 2)
    steps = {
        "linear": TensorDictModule(linear, [("obs", "x")], ["hidden"]),
        "clamp": TensorDictModule(
            torch.clamp, {"input": "hidden"}, [("out", "y")], method_kwargs={"max": 10.0}
        ),
    }
    return TensorDictSequential(steps, selected_out_keys=[("out", "y")])


def observe(step):
    point = Point(x=torch.full([2], float(step)), batch_size=[2], names=["env"])
    td = TensorDict({"a.b/c": point}, batch_size=[2], names=["env"])
    return td.set("gait", T([step % 2] * 2), spec=Spec("categorical", labels=["walk", "run"]))


def owner(steps=4):
    """Records of three slots, of each kind of storage."""
    module, kept = nn.Module(), {"persist_constraints": True, "persist_temporal": True}
    RecordTensor.create(module, "trace", 0.5, 1.5, torch.zeros(2), constraints={0: 2}, **kept)
    RecordTensor.create(module, "robots", 1.0, 3.0, None)
    RecordTensor.create(module, "learnt", 1.0, 3.0, nn.Parameter(torch.zeros(())))
    RecordTensor.create(module, "unused", 1.0, 3.0, None)
    ShapedTensor.create(module, "weights", T([1, 2, 3]) * steps, {0: 3})
    for step in range(1, steps + 1):
        push(module, step)
    return module


def push(module, step):
    module.trace.push(T([1.0, -1.0]) * step)
    module.robots.push(observe(step))
    module.learnt.push(T(float(step)))


class Program(nn.Module):
    def forward(self, td):
        y = td["obs", "x"] * td["scale"]
        point = Point(x=y.sum(-1), batch_size=td.batch_size)
        return TensorDict(y=y, batch_size=td.batch_size), point


def program_input(rows):
    x, scale = torch.arange(2.0 * rows).view(rows, 2), UnbatchedTensor(T([1.0, 10.0]))
    return TensorDict(obs={"x": x}, scale=scale, batch_size=[rows], names=["env"])


def trees():
    return {
        "batch": program_input(2),
        "no_batch_dims": TensorDict(x=T([1.0])),
        "two_batch_dims": TensorDict(x=torch.ones(2, 3), batch_size=[2, 3], names=[None, "time"]),
        "class": Point(x=T([1.0, 2.0]), batch_size=[2]),
    }


# Reading


def unpickle(name, **foreign):
    """Open a pickle. Another library's object is stored as a name, and given here by that name."""
    unpickler = pickle.Unpickler(io.BytesIO((DATA / f"{name}.pkl").read_bytes()))
    unpickler.persistent_load = foreign.__getitem__
    return unpickler.load()


FORMS = ["file", "pickle"]


def stored(name, form):
    """The container that an adapter made."""
    return load(DATA / f"{name}.safetensors") if form == "file" else unpickle(name)
