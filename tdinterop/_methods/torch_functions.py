"""The functions of torch that take containers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tdinterop._entries.casts import scalar_like
from tdinterop._entries.dense import kind
from tdinterop._entries.flattening import tensors_of
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._join import cat, stack
from tdinterop._methods.applying import ApplyMethods
from tdinterop._methods.placement import PlacementMethods, to_device
from tdinterop._methods.shapes import ShapeMethods
from tdinterop._plans.indexing import to_mask
from tdinterop._plans.ops import ValueOp, all_valid
from tdinterop._torch_private import DisableTorchFunctionSubclass
from tdinterop._tree.node import Node, find, leaves, tensors
from tdinterop._tree.values import map_values


class TorchFunctions(Node):
    """Any other function of torch refuses a container with a TypeError."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        handler = HANDLERS.get(func)
        if handler is None:
            if not all(issubclass(each, Node) or each is Tensor for each in types):
                return NotImplemented
            raise EntryTypeError(
                f"{getattr(func, '__name__', func)} takes tensors, not a container. Pass td[key], "
                "use td.apply(fn), or wrap a module in tdinterop.nn.TensorDictModule."
            )
        options = dict(kwargs or {})
        if not args:  # torch's names for the first argument.
            args = [options.pop(name) for name in ("input", "tensor", "tensors") if name in options]
        return handler(*args, **options)


def _like(make: Callable[..., Tensor]) -> Callable[..., Any]:
    def handler(node: Node, *args: Any, device: Any = None, **options: Any) -> Node:
        target = to_device(device)
        op = ValueOp(
            lambda t: make(t, *args, device=target, **options), device=target, on_valid=all_valid
        )
        return map_values(node, op)

    return handler


def _full_like(tensor: Tensor, fill_value: complex, **options: Any) -> Tensor:
    out = torch.empty_like(tensor, **options)
    with torch.no_grad():
        return out.fill_(scalar_like(fill_value, out))


def _where(condition: Tensor, input: Any, other: Any) -> Any:
    if isinstance(input, ApplyMethods):
        return ApplyMethods.where(input, condition, other)
    return ApplyMethods.where(other, ~to_mask(condition, other._batch_size), input)


def _permute(node: ShapeMethods, dims: Sequence[int]) -> Any:
    return ShapeMethods.permute(node, dims)


def _split(node: ShapeMethods, split_size_or_sections: Any, dim: int = 0) -> Any:
    return ShapeMethods.split(node, split_size_or_sections, dim)


def _grad(
    outputs: Sequence[Any], inputs: Sequence[Any], grad_outputs: Any = None, **options: Any
) -> Any:
    """The gradient of one container is a container; of several inputs, a tuple."""
    if not isinstance(grad_outputs, (list, tuple)):
        grad_outputs = [grad_outputs] * (len(outputs) if grad_outputs is None else 1)
    pairs = [
        pair
        for output, weights in zip(outputs, grad_outputs, strict=True)
        for pair in weighted(output, weights)
    ]
    wanted = [
        tensor
        for value in inputs
        for tensor in (_differentiable(value) if isinstance(value, Node) else [value])
    ]
    results, weights = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    with DisableTorchFunctionSubclass():  # Or one subclass would claim all the gradients.
        found = iter(torch.autograd.grad(results, wanted, weights, **options))
    op = ValueOp(lambda tensor: next(found) if tensor.requires_grad else None, view=True)
    grads = [map_values(value, op) if isinstance(value, Node) else next(found) for value in inputs]
    return grads[0] if len(inputs) == 1 and isinstance(inputs[0], Node) else tuple(grads)


def _differentiable(node: Node) -> list[Tensor]:
    return [tensor for tensor in tensors(node) if tensor.requires_grad]


def weighted(output: Any, weights: Any) -> list[tuple[Tensor, Any]]:
    """Each output tensor with its `grad_output`, which for containers is the one of its key."""
    if not isinstance(output, Node):
        return [(output, weights)]
    if weights is not None and not isinstance(weights, Node):
        raise ArgumentError("expected a container as the grad_output of a container.")
    pairs: list[tuple[Tensor, Any]] = []

    def record(tensor: Tensor, weight: Tensor | None = None) -> Tensor:
        pairs.append((tensor, weight))
        return tensor

    for path, entry in leaves(output):
        if any(tensor.requires_grad for tensor in tensors_of(entry)):
            kind(entry)._map_values(
                ValueOp(record), [] if weights is None else [find(weights, path)]
            )
    return pairs


# `compat` adds the functions that only call the method of their name.
HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.stack: stack,
    torch.cat: cat,
    torch.concat: cat,
    torch.split: _split,
    torch.unbind: ShapeMethods.unbind,
    torch.gather: ShapeMethods.gather,
    torch.flatten: ShapeMethods.flatten,
    torch.squeeze: ShapeMethods.squeeze,
    torch.unsqueeze: ShapeMethods.unsqueeze,
    torch.permute: _permute,
    torch.where: _where,
    torch.clone: PlacementMethods.clone,
    torch.zeros_like: _like(torch.zeros_like),
    torch.ones_like: _like(torch.ones_like),
    torch.empty_like: _like(torch.empty_like),
    torch.rand_like: _like(torch.rand_like),
    torch.randn_like: _like(torch.randn_like),
    torch.full_like: _like(_full_like),
    torch.autograd.grad: _grad,
}
