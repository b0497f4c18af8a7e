"""The container with declared fields."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tdinterop import TensorClass, TensorCollection, TensorDict, collate

Z = torch.zeros


class Box(TensorClass):
    low: Tensor
    high: Tensor
    scale: float = 1.0
    label: Tensor | None = None
    sides: ClassVar[int] = 4

    @property
    def width(self):
        return self.high - self.low

    def grown(self):
        return self.replace(high=self.high + self.scale)


class Scene(TensorClass):
    box: Box
    mean: Tensor
    log: list[str] = dataclasses.field(default_factory=lambda: ["a", "b"])
    options: dict[str, Any] | None = None


class Scaled(TensorClass):
    pixels: Tensor
    total: Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.pixels = self.pixels / 2
        self.total = self.pixels.sum(-1)


def box(*batch):
    return Box(low=Z(*batch, 2), high=torch.ones(*batch, 2), batch_size=batch)


def test_fields_methods_and_properties_survive_batch_operations():
    rows = torch.cat([box(8, 5), box(1, 5)])[0].grown()
    assert isinstance(rows, Box)
    assert isinstance(rows, TensorCollection)
    assert not isinstance(rows, TensorDict)
    assert (rows.width.tolist(), rows.scale, rows.sides) == ([[2, 2]] * 5, 1.0, 4)


def test_a_field_that_is_none_is_no_key():
    b = box(2)
    assert (b.label, list(b.keys())) == (None, ["low", "high", "scale"])
    b.label = Z(2)
    assert "label" in dict(**b)
    b.label = None
    assert "label" not in b


def test_a_python_field_keeps_its_value():
    samples = [Box(low=Z(1), high=Z(1), scale=scale) for scale in (0.1, np.float64(2))]
    assert type(samples[0].scale) is float
    assert collate(samples).scale == [0.1, 2]
    assert Scene(box=box(2), mean=Z(2), options={"k": 1}, batch_size=[2])[0].options == {"k": 1}


def test_nested_classes_and_fields_named_like_methods():
    scene = Scene(box={"low": Z(2), "high": Z(2)}, mean=[1.0, 2.0], batch_size=[2])
    assert isinstance(scene[1].box, Box)
    assert (scene[1].mean, scene[1].log, scene.sum(0).mean) == (2, ["a", "b"], 3)


def test_inheritance_adds_fields_and_changes_defaults():
    class Tagged(Box):
        tag: str
        scale = 2.0

    tagged = Tagged(low=Z(3), high=Z(3), tag="t", batch_size=[3]).grown()[0]
    assert isinstance(tagged, Tagged)
    assert (tagged.high, tagged.tag, box(1).scale) == (2, "t", 1.0)


def test_conversions():
    td = box(2).to_tensordict()
    assert (type(td).__name__, td.batch_size) == ("TensorDict", (2,))
    for back in (Box.from_tensordict(td), Box(td), Box(td.to_dict(), batch_size=[2])):
        assert isinstance(back, Box)
        assert (back.batch_size, back.low is td["low"]) == ((2,), True)
    assert Box.from_tensordict(td.exclude("scale")).scale == 1.0


def test_only_the_users_construction_runs_post_init():
    assert Scaled({"pixels": torch.ones(2)}).total == 1
    batch = Scaled(pixels=torch.ones(3, 2), batch_size=[3])
    for value in (batch, batch[0]):
        results = [
            value.clone(),
            collate([value]),
            type(value)(dict(value.items())),
            Scaled.from_tensordict(value.to_tensordict()),
            tree_map(torch.clone, value),
            dataclasses.replace(value),
            copy.deepcopy(value),
            pickle.loads(pickle.dumps(value)),
        ]
        assert {result.pixels.max().item() for result in results} == {0.5}


def test_a_rebuild_neither_misses_nor_restores_removed_fields():
    for value in (box(2), box()):
        part = value.select("low")
        assert list(type(part)(dict(part.items())).keys()) == ["low"]


def test_flat_keys_that_are_no_fields_give_a_tensordict():
    flat = Scene(box=box(2), mean=Z(2), batch_size=[2]).flatten_keys()
    assert isinstance(flat, TensorDict)
    assert isinstance(box(2).flatten_keys(), Box)


@pytest.mark.parametrize("name", ["keys", "to", "batch_size", "values", "_entries"])
def test_a_field_that_would_break_the_protocol_is_refused_at_definition(name):
    with pytest.raises(TypeError, match=f"field called '{name}'"):
        type(TensorClass)("Bad", (TensorClass,), {"__annotations__": {name: Tensor}})


def test_mistakes_are_loud():
    with pytest.raises(TypeError, match=r"needs the fields \['high'\]"):
        Box(low=Z(1))
    with pytest.raises(TypeError, match=r"'hihg': is not a field of Box.*'high'"):
        Box(low=Z(1), high=Z(1), hihg=Z(1))
    with pytest.raises(TypeError, match="keywords"):
        Box(Z(1), Z(1))
    with pytest.raises(KeyError, match="to_tensordict"):
        box(1)["extra"] = Z(1)
    with pytest.raises(AttributeError, match="extra"):
        box(1).extra = Z(1)
    with pytest.raises(RuntimeError, match="entry 'low'"):
        box(1).low = Z(2)
    with pytest.raises(TypeError, match="one class"):
        torch.stack([box(1), box(1).to_tensordict()])
    with pytest.raises(TypeError, match="no @dataclass"):
        dataclasses.dataclass(Box)
    with pytest.raises(TypeError, match="__post_init__"):
        type(TensorClass)("Bad", (TensorClass,), {"__init__": lambda self: None})


def test_dataclasses_replace_applies_its_changes():
    changed = dataclasses.replace(box(2), scale=3.0)
    assert (changed.scale, changed.batch_size) == (3.0, (2,))
    with pytest.raises(TypeError, match="nope"):
        dataclasses.replace(box(2), nope=1)
