"""Every public method, crossed with every kind of entry and both container forms."""

import pytest
import torch
from methods import MOVES, ROWS, VALUES
from rows import FORMS, KINDS
from subject import UNEVEN, Subject

from tdinterop import TensorClass, TensorCollection, TensorDict
from tdinterop._tensorclass import _RESERVED


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ROWS)
def test_method(name, kind, form):
    ROWS[name](Subject(name, kind, form))


def public_names():
    plumbing = {"__init__", "__new__", "__init_subclass__", "__post_init__", "__weakref__"}
    plumbing.add("__class_getitem__")
    return {
        name
        for cls in {*TensorDict.__mro__, *TensorClass.__mro__} - {object}
        for name, value in vars(cls).items()
        if not name.startswith("_") or (name.endswith("__") and hasattr(value, "__qualname__"))
    } - plumbing


def test_every_public_method_has_a_row():
    assert public_names() - ROWS.keys() == set()


def test_no_method_relies_on_a_name_that_a_field_may_take():
    free = {name for name in public_names() - _RESERVED if not name.startswith("_")}
    fields = {"__annotations__": dict.fromkeys(free, torch.Tensor), **dict.fromkeys(free)}
    td = type(TensorClass)("Shadowing", (TensorClass,), fields)(add=UNEVEN + 1.0, batch_size=[2, 3])
    for name, args in (MOVES | VALUES).items():
        assert getattr(TensorCollection, name)(td, *args).add is not None
    assert torch.equal(torch.stack([torch.clone(td + td)]).add[0], 2 * td.add)
