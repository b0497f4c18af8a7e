"""One function of the real items of ragged rows, with torch's rules for broadcasting."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.layout import SIZES, SUBCLASS, tidy
from tdinterop._entries.ragged.entry import UNEVEN
from tdinterop._entries.ragged.items import RaggedItems, spread
from tdinterop._entries.subclasses import as_plain
from tdinterop._errors import BatchError
from tdinterop._plans.devices import upload
from tdinterop._plans.dims import broadcasts_to
from tdinterop._torch_private import check_in_graph

R = TypeVar("R", bound=RaggedItems)

# Element-wise too, though not every release of torch tags them so.
_UNTAGGED = frozenset(
    {"where", "masked_fill", "clone", "detach", "isclose", "isfinite", "isreal", "floor_divide"}
    | {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "empty_like", "dropout"}
    | {"elu", "leaky_relu", "softplus", "log_sigmoid", "mish", "selu", "relu6", "hardtanh", "celu"}
    | {"hardswish", "hardsigmoid", "hardshrink", "softshrink", "softsign", "tanhshrink"}
    | {"threshold", "_threshold", "heaviside", "bernoulli", "clip", "fix", "real", "imag"}
    | {"multiply", "divide", "subtract", "negative", "absolute", "__and__", "__or__", "__xor__"}
    | {"greater", "greater_equal", "less", "less_equal", "not_equal"}
    | {"arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"}
)
# torch tags an overload of these, but they reduce or give something other than one tensor.
_MISTAGGED = frozenset({"max", "min", "equal", "frexp"})


@functools.cache
def is_elementwise(name: str) -> bool:
    """Whether torch's function of this name works on each item alone, and not in place."""
    if name in _UNTAGGED:
        return True
    if name.endswith("_") or name in _MISTAGGED:
        return False
    if name.startswith("special_"):
        return not name.endswith(("softmax", "logsumexp"))
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if callable(packet) else ()
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def elementwise(like: R, fn: Callable[..., Tensor], operands: Sequence[Any]) -> R:
    """`fn` of the operands, of which `like` is the first that is ragged."""
    _, buffer, layout = like._read()
    if not layout.numel():  # No row shows the shape of the items.
        return _broadcast(like, fn, operands)
    flats, is_tidy = [], False
    for operand in operands:
        if operand is like:
            flats.append(like._gather(buffer, layout))
            is_tidy = flats[-1] is buffer
        elif isinstance(operand, RaggedItems) and _has_sizes(operand, layout):
            flats.append(operand._values())
        elif isinstance(operand, (RaggedItems, np.ndarray)) or (
            isinstance(operand, Tensor) and operand.ndim
        ):
            return _broadcast(like, fn, operands)
        else:
            flats.append(operand)
    layout = layout.clone(memory_format=torch.contiguous_format) if is_tidy else tidy(layout)
    if like._arena.subclasses != (None,):  # As with a tensor, maths gives plain values.
        layout[..., SUBCLASS] = 0
    result = like._of(as_plain(fn(*flats)).contiguous(), layout, (None,), like._arena.ragged_dim)
    result._arena.whole = like._arena.whole
    return result


def _has_sizes(ragged: RaggedItems, layout: Tensor) -> bool:
    own = ragged._layout
    if own.shape != layout.shape:
        return False
    if torch.compiler.is_compiling() and own.shape[-1] == SIZES + 1:
        check_in_graph((own[..., SIZES] == layout[..., SIZES]).all(), UNEVEN)
        return True
    return torch.equal(own, layout) or torch.equal(own[..., SIZES:], layout[..., SIZES:])


def _broadcast(like: R, fn: Callable[..., Tensor], given: Sequence[Any]) -> R:
    operands = [_fitted(like, operand) for operand in given]
    table, rows = like._table(), like.batch_size.numel()
    ragged = [operand for operand in operands if isinstance(operand, RaggedItems)]
    dense = [operand for operand in operands if isinstance(operand, Tensor) and operand.ndim]
    if all(r._item_shape() is not None for r in ragged) and all(t.shape[1] == 1 for t in dense):
        return like._with_items(fn(*[_by_item(operand, table[:, 0]) for operand in operands]))
    columns = [_by_row(operand, rows) for operand in operands]
    return like._with_rows([fn(*row) for row in zip(*columns, strict=True)])


def _fitted(like: RaggedItems, operand: Any) -> Any:
    """An operand, checked. A tensor gets one dim for the rows, of size 1 if they share it."""
    if isinstance(operand, RaggedItems):
        like._check_lengths(operand)
        _check_items(like, operand)
        return operand
    if isinstance(operand, np.ndarray):
        operand = upload(torch.from_numpy(operand.copy()), like.device)
    if not isinstance(operand, Tensor) or not operand.ndim:
        return operand
    batch, even = like.batch_size, like._even_dims()
    if like._item_shape() is not None:
        even[1:] = like._item_shape() or []
    shape = (*[1] * (like.ndim - operand.ndim), *operand.shape)
    lead, row = shape[: len(batch)], shape[len(batch) :]
    fits = len(row) == len(even) and all(
        size in (1, own) or (own == 1 and dim)
        for dim, (size, own) in enumerate(zip(row, even, strict=True))
    )
    if not fits or not broadcasts_to(lead, batch):
        dims = ", ".join("*" if size is None else str(size) for size in (*batch, *even))
        raise BatchError(
            f"a tensor of shape {list(operand.shape)} does not broadcast to ragged rows of "
            f"[{dims}]. Give one value a row as x[:, None], and one an item as "
            "RaggedTensor.from_padded(x, mask)."
        )
    # Like `lengths`, what was computed from them lies on the CPU.
    operand = as_plain(upload(operand, like.device) if operand.is_cpu else operand).reshape(shape)
    if all(size == 1 for size in lead):
        return operand.reshape(1, *row)
    return operand.expand(*batch, *row).reshape(batch.numel(), *row)


def _check_items(like: RaggedItems, other: RaggedItems) -> None:
    """Items broadcast only along a dim that has size 1 in every row, never in some by chance."""
    if other.ndim != like.ndim:
        raise BatchError(
            f"expected ragged rows with the same number of dims, got {like.ndim} and {other.ndim}. "
            "Add one with r[..., None]."
        )
    mine, theirs = like._table(), other._table()
    filled = mine[:, :1] > 0
    stretches = ((mine == 1) | ~filled).all(0) | ((theirs == 1) | ~filled).all(0)
    wrong = ((mine != theirs) & filled & ~stretches).any(1)
    if wrong.any():
        at = int(wrong.argmax())
        raise BatchError(
            f"{UNEVEN}, got {mine[at].tolist()} and {theirs[at].tolist()} in {like._row_name(at)}."
        )


def _by_item(operand: Any, lengths: Any) -> Any:
    if isinstance(operand, RaggedItems):
        return operand._items()
    if not isinstance(operand, Tensor) or not operand.ndim:
        return operand
    return operand[:, 0] if len(operand) == 1 else spread(operand[:, 0], lengths)


def _by_row(operand: Any, rows: int) -> Sequence[Any]:
    if isinstance(operand, RaggedItems):
        return operand._plain_rows()
    if not isinstance(operand, Tensor) or not operand.ndim:
        return [operand] * rows
    return operand.expand(rows, *operand.shape[1:]).unbind()
