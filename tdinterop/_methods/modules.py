"""A module's parameters and buffers as a container, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Size, Tensor
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy

from tdinterop._entries.equality import same_tensor
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, EntryTypeError, KeysDifferError, listing, missing_key
from tdinterop._keys import Path, to_key
from tdinterop._plans.dims import NO_BATCH
from tdinterop._torch_private import (
    anywhere,
    check_in_graph,
    in_transform,
    is_abstract,
    is_transformed,
    module_tables,
)
from tdinterop._tree.insert import put
from tdinterop._tree.node import Node, item, leaves

# Where a module keeps a tensor: the full path, and the dict that has it under the last name.
_Slot: TypeAlias = tuple[Path, dict[str, Any]]


class ModuleMethods(Node):
    """Keys are the names of submodules, parameters and buffers."""

    __slots__ = ()

    _to_params: ClassVar[Callable[[Any], Any]]  # The layer that has TensorDictParams gives it.

    @classmethod
    def from_module(
        cls,
        module: Module,
        *,
        lock: bool = False,
        remove_duplicate: bool = False,
        as_module: bool = False,
    ) -> Any:
        """A module's own parameters and buffers, not copies, nested as its submodules are.

        Args:
            module: Any `torch.nn.Module`.
            lock: Whether the result is locked.
            remove_duplicate: Keep a tied weight under its first key only. By default it is one
                tensor under each of its keys.
            as_module: Give a `tdinterop.nn.TensorDictParams` instead of a TensorDict.

        Raises:
            TypeError: If `module` is no module.
            RuntimeError: If a lazy module is not initialised yet.

        Examples:
            >>> model = torch.nn.Sequential(torch.nn.Linear(3, 2))
            >>> TensorDict.from_module(model)["0", "weight"] is model[0].weight
            True
        """
        node = _nested(_tensors(module, remove_duplicate), NO_BATCH, lock)
        return ModuleMethods._to_params(node) if as_module else node

    @classmethod
    def from_modules(
        cls,
        *modules: Module,
        lock: bool = False,
        remove_duplicate: bool = False,
        as_module: bool = False,
    ) -> Any:
        """Copies of the tensors of like modules, stacked into a batch of new parameters.

        Args:
            *modules: One for each row, such as the members of an ensemble.
            lock: Whether the result is locked.
            remove_duplicate: Keep a tied weight under its first key only.
            as_module: Give a `tdinterop.nn.TensorDictParams` instead of a TensorDict.

        Raises:
            KeyError: If the modules' tensors have different names.
            RuntimeError: If they differ in shape or dtype, or there is no module.

        Examples:
            >>> params = TensorDict.from_modules(*[torch.nn.Linear(3, 2) for _ in range(4)])
            >>> len(params), params["weight"].shape
            (4, torch.Size([4, 2, 3]))
        """
        if not modules:
            raise BatchError("expected at least one module, got none.")
        tables = [_tensors(module, remove_duplicate) for module in modules]
        for number, table in enumerate(tables):
            if table.keys() != tables[0].keys():
                odd = sorted(table.keys() ^ tables[0].keys())[0]
                raise KeysDifferError(f"is in only one of the modules 0 and {number}.", odd)
        made: dict[tuple[int, ...], Tensor] = {}
        stacked = {}
        for path in tables[0]:
            column = [table[path] for table in tables]
            ids = tuple(map(id, column))
            stacked[path] = made[ids] = made[ids] if ids in made else _stack(column, path)
        node = _nested(stacked, Size([len(modules)]), lock)
        return ModuleMethods._to_params(node) if as_module else node

    def to_module(self, module: Module, *, inplace: bool = False) -> Any:
        """Give a module these tensors, and return those that it had. `with` puts them back.

        Keys may be nested or dotted, and the module keeps what is left out. Tied weights stay tied.
        A tensor that autograd follows goes in as it is, so that gradients reach it; any other takes
        a parameter's place as a parameter. An integer buffer stays one, rounded.

        Args:
            module: It is changed only if every entry fits.
            inplace: Copy the values into the module's own tensors, so that an optimizer made
                earlier still works.

        Raises:
            KeyError: If the module has no tensor under one of these keys.
            RuntimeError: If a shape differs, or tied weights are given different values.

        Examples:
            >>> model = torch.nn.Linear(2, 1)
            >>> with TensorDict(weight=torch.ones(1, 2), bias=torch.zeros(1)).to_module(model):
            ...     model(torch.tensor([3.0, 4.0])).item()
            7.0
        """
        changes = _plan(self, module)
        if inplace:
            before = [(slot, _held(slot).detach().clone()) for slot, _ in changes]
        else:
            before = [(slot, _held(slot)) for slot, _ in changes]
        _install(changes, inplace)
        old = _nested({path: tensor for (path, _), tensor in before}, NO_BATCH, False)
        old._undo = lambda _: _install(before, inplace)
        return old


def _slots(module: Module) -> Iterator[_Slot]:
    if not isinstance(module, Module):
        raise EntryTypeError(f"expected a torch.nn.Module, got {type(module).__name__}.")
    for prefix, part in module.named_modules(remove_duplicate=False):
        above = prefix.split(".") if prefix else []
        for table in module_tables(part):
            yield from (((*above, name), table) for name, t in table.items() if t is not None)


def _held(slot: _Slot) -> Tensor:
    return slot[1][slot[0][-1]]  # type: ignore[no-any-return]


def _tensors(module: Module, remove_duplicate: bool) -> dict[Path, Tensor]:
    found: dict[Any, tuple[Path, Tensor]] = {}
    for slot in _slots(module):
        if is_lazy(tensor := _held(slot)):  # type: ignore[no-untyped-call,unused-ignore]
            raise BatchError("is not initialised. Call the lazy module once first.", slot[0])
        found.setdefault(tensor if remove_duplicate else slot[0], (slot[0], tensor))
    return dict(found.values())


def _nested(tensors: dict[Path, Tensor], batch: Size, lock: bool) -> Any:
    out: Any = Node._plain._make({}, batch, None, None)
    for path, tensor in tensors.items():
        put(out, path, tensor)
    out._locked = lock
    return out


def _stack(column: list[Tensor], path: Path) -> Tensor:
    forms = {(tuple(tensor.shape), tensor.dtype) for tensor in column}
    if len(forms) > 1:
        raise BatchError(
            f"expected one shape and dtype in all modules, got {listing(forms)}.", path
        )
    stacked = torch.stack([tensor.detach() for tensor in column])
    needs_grad = any(tensor.requires_grad for tensor in column)
    return Parameter(stacked, needs_grad) if isinstance(column[0], Parameter) else stacked


def _plan(node: Node, module: Module) -> list[tuple[_Slot, Tensor]]:
    """The tensor for each slot that changes. Nothing is changed yet."""
    slots = {".".join(slot[0]): slot for slot in _slots(module)}
    firsts: dict[Tensor, tuple[Path, Tensor, Tensor]] = {}  # By the tensor that the module has.
    for path, entry in leaves(node):
        name, new = ".".join(path), item(entry)
        if name not in slots:
            raise missing_key(path, slots)
        old = _held(slots[name])
        if not isinstance(new, Tensor) or new.shape != old.shape:
            came = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise BatchError(
                f"expected a tensor of shape {list(old.shape)}, got {came}. For a batch of "
                "modules, take one row or use tdinterop.vmap.",
                path,
            )
        if old not in firsts:
            firsts[old] = (path, new, _in_place_of(old, new))
        first_path, first, _ = firsts[old]
        if new is not first and _breaks_tie(first, new):
            raise BatchError(
                f"is tied to {to_key(first_path)!r} in the module, but has other values. Keep one "
                "of them, with exclude() or from_module(remove_duplicate=True).",
                path,
            )
    return [(slot, firsts[_held(slot)][2]) for slot in slots.values() if _held(slot) in firsts]


def _breaks_tie(first: Tensor, other: Tensor) -> bool:
    """Whether two values for one weight differ. A graph finds that out when it runs."""
    if not (is_abstract(first) or is_abstract(other)):
        return not same_tensor(first, other)
    differs = (first != other) & ~(first.isnan() & other.isnan())
    if not torch.compiler.is_compiling():
        return anywhere(differs)
    if not in_transform():  # vmap has no rule for the check.
        check_in_graph(~differs.any(), "to_module: weights that are tied got different values.")
    return False


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    if new.is_floating_point() and not (old.is_floating_point() or old.is_complex()):
        new = new.round().to(old.dtype)  # A mean of counters.
    if not isinstance(old, Parameter) or isinstance(new, Parameter):
        return new
    followed = new.requires_grad or is_transformed(new) or torch.compiler.is_compiling()
    return new if followed else Parameter(new, old.requires_grad)


def _install(changes: list[tuple[_Slot, Tensor]], inplace: bool) -> None:
    if not inplace:
        for (path, table), tensor in changes:
            table[path[-1]] = tensor
        return
    writes = Writes()
    with torch.no_grad():
        for slot, tensor in changes:
            writes.copy(_held(slot), None, tensor)
        writes.commit()
