"""The tensors that a handle keeps on its owner."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tdinterop._torch_private import module_tables, outside_graph
from tdinterop.record._layout import Layout

LAZY = (nn.UninitializedBuffer, nn.UninitializedParameter)


class Storage:
    """Buffers, or one parameter, looked up at each use, since `owner.to()` replaces them.

    It holds the owner's two tables of tensors, and the owner only weakly. So there is no
    reference cycle, and a handle still works when its owner is gone.
    """

    def __init__(self, stem: str) -> None:
        self.stem, self.layout, self.keys = stem, Layout(), [stem]
        self.buffers: dict[str, Any] = {stem: None}
        self.parameters: dict[str, Any] = {}
        self.shown: dict[str, Any] = {}  # Plain attributes, which the owner has a copy of.
        self.hidden: list[Any] = []  # Uninitialised tensors, while a state dict is made.
        self.is_lent = False  # Whether a state dict may share the memory.
        self._owner: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        in_graph = [t for t in self.tensors() if t is not None and t.grad_fn is not None]
        return vars(self) | {"_owner": self.owner, "in_graph": in_graph}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for tensor in state.pop("in_graph"):  # The graph stays with the original.
            tensor.requires_grad_(False)
        vars(self).update(state)
        self._owner = None if state["_owner"] is None else weakref.ref(state["_owner"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        # torch refuses these two kinds. The table may hold those of other records too.
        for t in self.buffers.values():
            if isinstance(t, nn.UninitializedBuffer):
                memo.setdefault(id(t), nn.UninitializedBuffer(**kept_options(t)))
            elif t is not None and t.grad_fn is not None and id(t) not in memo:
                memo[id(t)] = t.detach().clone()
        new = memo[id(self)] = Storage(self.stem)
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return new

    @property
    def owner(self) -> nn.Module | None:
        """The module, while it is alive."""
        return None if self._owner is None else self._owner()

    def move_to(self, owner: nn.Module | None) -> None:
        """Take the tensors and attributes off their owner, and put them on another."""
        old = self.owner
        tables: Any = ({}, {}) if owner is None else module_tables(owner)
        for source, target in zip((self.parameters, self.buffers), tables, strict=True):
            # A container has None under the stem.
            target.update({k: source.pop(k) for k in (self.stem, *self.keys) if k in source})
        self.parameters, self.buffers = tables
        self._owner = None if owner is None else weakref.ref(owner)
        for name, value in self.shown.items():
            if old is not None:
                vars(old).pop(name, None)
            self.show(name, value)

    def reclaim(self) -> None:
        """Leave the memory to the state dicts, in step with their pointers, and go on in a copy."""
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and self.stem in self.parameters:
            outside_graph(self.reclaim)  # A graph cannot both move a parameter and write to it.
            return
        self.is_lent = False
        for key, tensor in zip(self.keys, self.tensors(), strict=True):
            if is_ignored(tensor):
                continue
            if is_compiling:
                self.buffers[key] = tensor.clone()
            else:
                set_data(tensor, tensor.detach().clone())

    def show(self, name: str, value: Any) -> None:
        """Set a plain attribute of the owner."""
        self.shown[name] = value
        owner = self._owner and self._owner()
        if owner is not None:
            owner.__dict__[name] = value

    def get(self, key: str) -> Any:
        """One tensor, or None."""
        tensor = self.buffers.get(key)
        return self.parameters.get(key) if tensor is None else tensor

    def tensors(self) -> list[Any]:
        """One tensor for each leaf of the layout."""
        tensor = self.buffers.get(self.stem)
        return [self.get(key) for key in self.keys] if tensor is None else [tensor]

    def put(self, key: str, tensor: Tensor | None) -> None:
        """Replace one tensor. A parameter stays the same object, unless another is given."""
        parameter = self.parameters.get(key)
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            self.buffers.pop(key, None)
            self.parameters[key] = tensor
        elif tensor is None or parameter is None:
            self.buffers[key] = _usable(tensor)
        else:
            if isinstance(parameter, LAZY):
                parameter.materialize((0,))
            set_data(parameter, tensor.detach())

    def replace(self, tensors: Sequence[Tensor | None], layout: Layout | None = None) -> None:
        """Replace all the tensors, and maybe the layout."""
        if layout is not None:
            keys = layout.keys(self.stem)
            if self.stem in self.parameters and (tensors[0] is None or keys != self.keys):
                raise RuntimeError(
                    f"{self.stem} is a parameter, and takes only a tensor. Create it anew to "
                    "store None or a container."
                )
            self.buffers.update({self.stem: None} if self.stem not in keys else {})
            for key in set(self.keys) - {self.stem, *keys}:
                del self.buffers[key]
            self.layout, self.keys = layout, keys
        for key, tensor in zip(self.keys, tensors, strict=True):
            self.put(key, tensor)


def is_ignored(value: object) -> bool:
    """Whether a value stands for storage that is not allocated yet."""
    if type(value) is not Tensor and (value is None or isinstance(value, LAZY)):
        return True
    return isinstance(value, Tensor) and value.shape == (0,)


def kept_options(old: Any) -> dict[str, Any]:
    """What new storage takes from the old."""
    if old is None:
        return {}
    return {"device": old.device, "dtype": old.dtype, "requires_grad": old.requires_grad}


def set_data(tensor: Tensor, data: Tensor) -> None:
    """Give a tensor other memory, so that it stays the same object."""
    if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
        tensor.grad = None
    tensor.data = data if tensor.is_inference() else _usable(data)


def _usable(tensor: Tensor | None) -> Any:
    """What is allocated during validation must take writes in training too."""
    if type(tensor) is not Tensor or torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()
