"""Gradients and state dicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from tdinterop._entries.dense import kind
from tdinterop._errors import BatchError, KeysDifferError, listing
from tdinterop._keys import Path
from tdinterop._methods.structure import StructureMethods
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.ops import ValueOp
from tdinterop._tree.insert import Journal, put
from tdinterop._tree.node import Node, leaves, tensors, view
from tdinterop._tree.values import map_values
from tdinterop._tree.write import write


class AutogradMethods(StructureMethods):
    """These reach ragged and unbatched tensors too."""

    __slots__ = ()

    @property
    def requires_grad(self) -> bool:
        """Whether any tensor requires grad."""
        return any(tensor.requires_grad for tensor in tensors(self))

    @property
    def grad(self) -> Self | None:
        """The gradients of the entries that have one; None if none has."""
        grads = map_values(self, ValueOp(_grad, view=True))
        return grads if tensors(grads) else None

    @property
    def data(self) -> Self:
        """The same data, with writes that autograd does not track."""
        return map_values(self, ValueOp(lambda tensor: tensor.data, view=True))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether the float and complex tensors require grad."""

        def check(tensor: Tensor) -> Tensor:
            if not requires_grad and not tensor.is_leaf:
                raise BatchError("only a leaf can stop requiring grad. Use detach().")
            return tensor

        map_values(self, ValueOp(check, view=True))
        for tensor in _own(self):
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> Self:
        """Drop the gradients, or fill them with zeros."""
        for tensor in _own(self):
            grad = _grad(tensor)
            if set_to_none:
                tensor.grad = None
            elif grad is not None:
                grad.detach().zero_()
        return self

    def state_dict(self, *, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The entries under flat keys such as `"a.b"`, detached unless `keep_vars`."""
        node = self if keep_vars else map_values(self, ValueOp(torch.detach, view=True))
        entries = dict(leaves(node))
        return {prefix + name: view(entries[path]) for name, path in _flat_names(node).items()}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Self:
        """Copy in a `state_dict()`, or with `assign` take its values as the entries."""
        names = _flat_names(self)
        if strict and names.keys() != state_dict.keys():
            raise KeysDifferError(
                f"expected the keys {listing(names)}, got {listing(state_dict)}. "
                "With strict=False, only the common ones are loaded."
            )
        values = {names[name]: value for name, value in state_dict.items() if name in names}
        if assign:
            with Journal() as journal:
                for path, value in values.items():
                    put(self, path, value, journal)
        else:
            with torch.no_grad():
                write(self, whole_region(self._batch_size), values, create=False)
        return self


def _own(node: Node) -> list[Tensor]:
    return [tensor for _, entry in leaves(node) for tensor in kind(entry)._grad_leaves()]


def _grad(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def _flat_names(node: Any) -> dict[str, Path]:
    # flatten_keys refuses two entries with one flat name.
    return dict(zip(StructureMethods.flatten_keys(node)._entries, dict(leaves(node)), strict=True))
