"""What editors and shells learn of the containers."""

import dataclasses
import inspect

import torch

from tdinterop import TensorClass, TensorDict
from tdinterop.compat._classes import tensorclass

SETTINGS = ["batch_size", "device", "names"]


def test_a_tensordict_shows_its_arguments():
    expected = ["source", *SETTINGS, "lock", "non_blocking", "entries"]
    for cls in (TensorDict, type(TensorDict(batch_size=[2]))):
        assert list(inspect.signature(cls).parameters) == expected


def test_a_tensorclass_shows_its_fields():
    class Box(TensorClass):
        scale: float = 1.0
        low: torch.Tensor
        tags: list[str] = dataclasses.field(default_factory=list)
        area: torch.Tensor = dataclasses.field(init=False)

    shown = inspect.signature(Box).parameters
    assert list(shown) == ["scale", "low", "tags", *SETTINGS]
    assert (shown["scale"].default, shown["low"].annotation) == (1.0, torch.Tensor)
    assert [name for name, p in shown.items() if p.default is p.empty] == ["low"]
    assert {p.kind for p in shown.values()} == {inspect.Parameter.KEYWORD_ONLY}


def test_tensordicts_classes_show_what_they_take_by_position():
    @tensorclass
    class Step:
        obs: torch.Tensor
        count: int = 0

    @tensorclass
    class Own:
        obs: torch.Tensor

        def __init__(self, width):
            self.obs = torch.ones(width)

    assert inspect.signature(Step).bind(1, 2).arguments == {"obs": 1, "count": 2}
    assert list(inspect.signature(Own).parameters) == ["width", *SETTINGS]


def test_ipython_is_given_the_keys():
    td = TensorDict(x=1, obs={"position": 2})
    assert td._ipython_key_completions_() == ["x", "obs", ("obs", "position")]
