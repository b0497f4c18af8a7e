"""Annotations can be read at run time, by `get_type_hints` and by beartype."""

import importlib
import inspect
import pkgutil
import typing

import pytest
import torch
from beartype import beartype
from beartype.roar import BeartypeCallHintViolation

import tdinterop
from tdinterop import TensorClass, TensorCollection, TensorDict

MODULES = ["tdinterop"] + [
    f"{package.__name__}.{module.name}"
    for package in (tdinterop, tdinterop.adapters)
    for module in pkgutil.iter_modules(package.__path__)
    if module.name[0] != "_" and module.name not in ("adapters", "ray")
]


def methods(cls):
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("tdinterop") else ():
            if name[0] != "_" or name.endswith("__"):
                is_property = isinstance(member, property)
                found = [member.fget, member.fset] if is_property else [member]
                yield from filter(inspect.isfunction, [getattr(f, "__func__", f) for f in found])


def public(module):
    """Its classes, functions and methods."""
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from [value, *methods(value)]
        elif inspect.isfunction(value):
            yield value


# torch's IterableDataset is built on typing.Iterable.
@pytest.mark.filterwarnings("ignore::beartype.roar.BeartypeDecorHintPep585DeprecationWarning")
@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_hints_that_can_be_read_and_checked(name):
    values, failed = set(public(importlib.import_module(name))), []
    for value in values:
        try:
            typing.get_type_hints(value)
            if inspect.isfunction(value):  # In a class of its own, which `Self` needs.
                beartype(type("Holder", (), {"member": value}))
        except Exception as error:
            failed.append(f"{value.__module__}.{value.__qualname__}: {error!r:.200}")
    assert values
    assert sorted(failed) == []


def test_the_walk_reaches_inherited_methods_and_setters():
    found = set(public(tdinterop))
    assert {TensorDict, TensorDict.select, TensorDict.names.fset, tdinterop.load} <= found


def test_a_checked_method_takes_nested_keys_and_refuses_others():
    get, td = beartype(TensorCollection.get), TensorDict({"a": {"b": {"c": torch.ones(())}}})
    assert get(td, ("a", ("b", "c"))) == 1
    with pytest.raises(BeartypeCallHintViolation):
        get(td, 3)


@pytest.mark.parametrize("base", [TensorClass, TensorDict])
def test_a_container_class_takes_beartypes_decorator(base):
    @beartype
    class Sample(base):
        x: torch.Tensor

        def scaled(self, by: float) -> TensorCollection:
            return self * by

    batch = Sample(x=torch.ones(2), batch_size=[2])
    assert batch[0].scaled(2.0).get("x") == 2
    with pytest.raises(BeartypeCallHintViolation):
        batch.scaled("2")
