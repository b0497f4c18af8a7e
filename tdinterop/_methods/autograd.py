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
        """Set whether the float and complex tensors require grad.

        Args:
            requires_grad: Only leaves of the autograd graph can be given False.

        Raises:
            RuntimeError: If it is False, and a tensor is no leaf.

        Examples:
            >>> td = TensorDict(x=[1.0, 2.0], ids=[3, 4], batch_size=[2]).requires_grad_()
            >>> td["x"].square().sum().backward()
            >>> td.grad.decode()
            [{'x': 2.0}, {'x': 4.0}]
        """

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
        """Drop the gradients, or fill them with zeros.

        Args:
            set_to_none: If false, the gradients stay, and are filled.

        Examples:
            >>> td = TensorDict(x=torch.ones(2)).requires_grad_()
            >>> td["x"].sum().backward()
            >>> td.zero_grad(set_to_none=False)["x"].grad.tolist(), td.zero_grad().grad
            ([0.0, 0.0], None)
        """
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
