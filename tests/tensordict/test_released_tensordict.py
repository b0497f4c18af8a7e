"""What release 0.1.0 stored from this adapter opens for good, and joins with fresh data."""

import pytest
import tensordict
import torch
from release_0_1 import FORMS, stored

import tdinterop
from tdinterop.adapters.tensordict import from_tensordict, to_tensordict
from tdinterop.testing import assert_close


def source():
    return tensordict.TensorDict(
        obs=torch.tensor([[1.0], [2.0]]),
        next={"done": torch.tensor([False, True])},
        task="reach",
        text=tensordict.NonTensorStack("a", "b"),
        batch_size=[2],
        names=["env"],
    )


def lazy():
    return tensordict.lazy_stack([tensordict.TensorDict(ids=torch.arange(n)) for n in (1, 3)])


def to_store():
    return {"tensordict": from_tensordict(source()), "tensordict_lazy": from_tensordict(lazy())}


@pytest.mark.parametrize("form", FORMS)
def test_it_exports_and_joins(form):
    old, fresh = stored("tensordict", form), from_tensordict(source())
    assert_close(old, fresh)
    back = to_tensordict(tdinterop.cat([old, fresh]))
    assert (back.names, back["task"], list(back["text"])) == (["env"], "reach", ["a", "b"] * 2)
    assert back["obs"].tolist() == [[1], [2]] * 2
    assert back["next", "done"].tolist() == [False, True] * 2


@pytest.mark.parametrize("form", FORMS)
def test_a_lazy_stack(form):
    back = to_tensordict(tdinterop.cat([stored("tensordict_lazy", form), from_tensordict(lazy())]))
    assert isinstance(back, tensordict.LazyStackedTensorDict)
    assert [row["ids"].tolist() for row in back.unbind(0)] == [[0], [0, 1, 2]] * 2
