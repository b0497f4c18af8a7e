"""One element-wise function of a container and other operands; all the maths goes through it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.convert import is_mapping, to_entry
from tdinterop._entries.dense import kind
from tdinterop._errors import BatchError, EntryTypeError
from tdinterop._plans.dims import NO_BATCH, broadcast_sizes
from tdinterop._plans.ops import ValueOp
from tdinterop._torch_private import foreach
from tdinterop._tree.insert import remove
from tdinterop._tree.node import ABSENT, N, Node, find, leaves
from tdinterop._tree.values import broadcast, map_values, to_operand
from tdinterop._tree.write import write_values

Operand: TypeAlias = complex | Tensor | Node | dict[Any, Any]


def is_operand(value: object) -> bool:
    """Whether an operator should try `value`, and not leave the matter to it."""
    known = (Node, int, float, complex, Tensor, np.ndarray, np.number)
    return isinstance(value, known) or is_mapping(value)


def combine(node: N, fn: Callable[..., Tensor], *operands: Any, **options: Any) -> N:
    """`fn` of each tensor and its operands. `options` go to the `ValueOp`."""
    many = _for_lists(fn, operands, "")
    fn, paired = _bind(node, fn, operands)
    for other in paired:
        if isinstance(other, Node) and other._batch_size != node._batch_size:
            others = [operand for operand in paired if isinstance(operand, Node)]
            node = _stretched(node, others, keep_objects="on_objects" in options)
            break
    paired = paired and [broadcast(operand, node._batch_size, node) for operand in paired]
    return map_values(node, ValueOp(fn, len(node._batch_size), many=many, **options), paired)


def combine_(node: N, fn: Callable[..., Tensor], *operands: Any, **options: Any) -> N:
    """`combine` in place."""
    many = _for_lists(fn, operands, "_")
    fn, paired = _bind(node, fn, operands)

    def checked(tensor: Tensor, *others: Tensor) -> Tensor:
        # Autograd may need the old values after the write has replaced them.
        if torch.is_grad_enabled() and any(t.requires_grad for t in (tensor, *others)):
            tensor, others = tensor.clone(), tuple(other.clone() for other in others)
        result = fn(tensor, *others)
        if _category(result.dtype) > _category(tensor.dtype):
            raise BatchError(
                f"expected a result that fits {tensor.dtype}, got {result.dtype}. "
                "Use the form that is not in place, or exclude() this entry."
            )
        return result.to(tensor.dtype)

    paired = paired and [broadcast(operand, node._batch_size, node) for operand in paired]
    write_values(node, ValueOp(checked, len(node._batch_size), many_=many, **options), paired)
    return node


def _for_lists(fn: Any, operands: Sequence[Any], suffix: str) -> Any:
    """`fn` for lists of tensors, with its numbers bound, if torch has it."""
    name = None if torch.compiler.is_compiling() else _FOR_LISTS.get(fn)
    if name is None:
        return None
    numbers: list[Any] = []
    for operand in operands:
        if type(operand) in (int, float):
            numbers.append(operand)
        elif numbers or not isinstance(operand, Node):
            return None
    if name == "lerp" and (len(numbers) != 1 or not 0 <= numbers[0] <= 1):
        return None
    if numbers and (name, suffix) == ("mul", "_"):
        # Given a number, this one would first round it to half precision.
        numbers = [torch.tensor(float(numbers[0]), dtype=torch.float64, device="cpu")]
    many = foreach(name + suffix)
    return lambda *lists: many(*lists, *numbers)


def lerp(start: Tensor, end: Tensor | float, weight: Tensor | float) -> Tensor:
    """`torch.lerp`, which by itself wants tensors of one dtype."""
    end = end.to(start.dtype) if isinstance(end, Tensor) else torch.full_like(start, end)
    return start.lerp(end, weight.to(start.dtype) if isinstance(weight, Tensor) else weight)


_FOR_LISTS: dict[Any, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    torch.neg: "neg",
    lerp: "lerp",
}


def _category(dtype: torch.dtype) -> int:
    """The order behind `torch.can_cast`, which a graph cannot call."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _stretched(node: N, others: list[Node], *, keep_objects: bool) -> N:
    """The first operand at the size that all broadcast to. Its repeated objects give way."""
    longest = max(others, key=lambda other: len(other._batch_size))
    node = to_operand(longest, node)
    batch = broadcast_sizes([node._batch_size, *(other._batch_size for other in others)])
    if batch == node._batch_size:
        return node
    out: N = broadcast(node, batch, node)
    for path, entry in () if keep_objects else leaves(out):
        if not kind(entry)._numeric and find(longest, path, required=False) is not ABSENT:
            remove(out, path)
    return out


def _bind(
    node: Node, fn: Callable[..., Tensor], operands: Sequence[Any]
) -> tuple[Callable[..., Tensor], list[Any]]:
    """Put the numbers into `fn`, and leave the operands that the walk must pair with entries."""
    given, paired = [], []
    for operand in operands:
        given.append(_read(node, operand))
        if isinstance(given[-1], (Node, Tensor)):
            paired.append(given[-1])
    if len(paired) == len(given):
        return fn, paired
    if not paired:
        return lambda tensor: fn(tensor, *given), paired

    def bound(tensor: Tensor, *others: Tensor) -> Tensor:
        rest = iter(others)
        return fn(tensor, *[next(rest) if isinstance(o, (Tensor, Node)) else o for o in given])

    return bound, paired


def _read(node: Node, operand: Any) -> Any:
    if isinstance(operand, Node):
        return to_operand(node, operand)
    if operand is None or isinstance(operand, (int, float, complex, Tensor)):
        return operand
    if not is_operand(operand):
        raise EntryTypeError(
            f"expected a number, a tensor or a container, got {type(operand).__name__}."
        )
    if isinstance(operand, np.number):
        return operand.item()
    return (
        to_entry(operand, NO_BATCH)
        if isinstance(operand, np.ndarray)
        else to_operand(node, operand)
    )
