"""Gradients."""

from __future__ import annotations

from typing import Self

from torch import Tensor

from tdinterop._entries.dense import kind
from tdinterop._errors import BatchError
from tdinterop._plans.ops import ValueOp
from tdinterop._tree.node import (
    Node,
    leaves,
    tensors,
)
from tdinterop._tree.values import map_values


class AutogradMethods(Node):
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


def _own(node: Node) -> list[Tensor]:
    return [tensor for _, entry in leaves(node) for tensor in kind(entry)._grad_leaves()]


def _grad(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None
