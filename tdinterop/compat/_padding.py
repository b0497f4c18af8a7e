"""`pad` and `pad_sequence`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.dense import kind
from tdinterop._errors import ArgumentError, BatchError, add_key_path, require_path
from tdinterop._join import cat, stack
from tdinterop._keys import Key, Path
from tdinterop._plans.dims import find_dim
from tdinterop._tree.insert import put
from tdinterop._tree.node import ABSENT, Node, find, leaves, shallow_copy, view
from tdinterop.compat._containers import TensorDict, refuse

_Fill = Callable[[Path], complex]


def pad(
    tensordict: TensorCollection,
    pad_size: Sequence[int],
    value: complex = 0.0,
    inplace: bool = False,
    safe: bool = True,
) -> Any:
    """Add rows around the batch dims. Their objects are None, and their ragged rows empty.

    Args:
        tensordict: The container.
        pad_size: How many go before and after dim 0, then dim 1, and so on. Less than 0 cuts.
        value: The number in the new rows.
        inplace: Refused.
        safe: Has no effect, since the container never changes.
    """
    refuse(inplace=inplace)
    if len(pad_size) % 2 or len(pad_size) > 2 * tensordict.ndim:
        raise BatchError(
            f"expected two sizes for each of at most {tensordict.ndim} dims, got {list(pad_size)}."
        )
    out = tensordict
    for dim, sides in enumerate(zip(pad_size[::2], pad_size[1::2], strict=True)):
        out = _widened(out, dim, *sides, lambda path: value)
    return out if pad_size else TensorCollection.clone(out)


def pad_sequence(
    list_of_tensordicts: Sequence[TensorCollection],
    pad_dim: int = 0,
    padding_value: complex | Mapping[Key, complex] = 0.0,
    out: TensorCollection | None = None,
    return_mask: bool | Key = False,
    padding_side: str = "right",
) -> Any:
    """Pad each tensor to the longest under its key, and stack the containers.

    Args:
        list_of_tensordicts: The containers.
        pad_dim: The dim of the tensors, counting batch dims.
        padding_value: A number, or one for each key, with 0 for the others.
        out: A container to write the result into.
        return_mask: Add masks that are true on the data, under "masks" or under this key.
        padding_side: "right" or "left".
    """
    nodes = list(list_of_tensordicts)
    if not nodes or padding_side not in ("left", "right"):
        raise ArgumentError("expected some containers, and 'left' or 'right' as padding_side.")
    fill = _fills(nodes[0], padding_value)
    dense = [path for path, entry in leaves(nodes[0]) if isinstance(view(entry), Tensor)]
    dims = {path: _dim_of(nodes[0], path, pad_dim) for path in dense}
    pad_dim = next(iter(dims.values())) if len(set(dims.values())) == 1 else pad_dim
    is_left = padding_side == "left"
    result = stack(_padded(nodes, (), pad_dim, fill, is_left), out=out)
    if return_mask is False:
        return result
    key = require_path("masks" if return_mask is True else return_mask)
    if find(result, key, required=False) is not ABSENT:
        raise ArgumentError("is an entry already. Give return_mask another key.", key)
    result = TensorDict(result) if result._fields_by_name and out is None else result
    for path, dim in dims.items():
        whole = view(find(result, path))
        lengths = torch.tensor([view(find(node, path)).shape[dim] for node in nodes])
        mask = (torch.arange(whole.shape[dim + 1]) < lengths[:, None]).to(whole.device)
        mask = mask.flip(1) if is_left else mask
        shape = whole.shape[: max(dim + 2, result.ndim)]
        mask = mask.view(len(nodes), *[1] * dim, -1, *[1] * (len(shape) - dim - 2))
        put(result, key + path, mask.expand(shape).contiguous())
    return result


def _fills(node: Node, values: complex | Mapping[Key, complex]) -> _Fill:
    if not isinstance(values, Mapping):
        return lambda path: values
    by_path = {require_path(key): value for key, value in values.items()}
    for path in by_path:
        find(node, path)
    return lambda path: by_path.get(path, 0)


def _dim_of(node: Node, path: Path, dim: int) -> int:
    try:
        return find_dim(dim, view(find(node, path)).ndim)
    except IndexError as error:
        add_key_path(error, *path)
        raise


def _padded(nodes: list[Any], above: Path, dim: int, fill: _Fill, is_left: bool) -> list[Any]:
    """Copies of the nodes, with one size along `dim` for each key."""
    if 0 <= dim < nodes[0].ndim:
        gaps = _gaps(nodes, dim, is_left)
        inner = functools.partial(_under, above, fill)
        return [_widened(node, dim, *gap, inner) for node, gap in zip(nodes, gaps, strict=True)]
    copies = [shallow_copy(node) for node in nodes]
    for key in nodes[0]._entries:
        parts = [find(node, (key,)) for node in nodes]
        if all(isinstance(part, Node) for part in parts):
            parts = _padded(parts, (*above, key), dim, fill, is_left)
        elif all(isinstance(part, Tensor) for part in parts):
            # With the dims up to `dim` as batch dims, the tensor is padded as a container is.
            rank = find_dim(dim, parts[0].ndim) + 1
            held = [TensorDict({key: part}, part.shape[:rank]) for part in parts]
            parts = [node[key] for node in _padded(held, above, rank - 1, fill, is_left)]
        for copy, part in zip(copies, parts, strict=True):
            put(copy, (key,), part)
    return copies


def _under(above: Path, fill: _Fill, path: Path) -> complex:
    return fill(above + path)


def _gaps(nodes: list[Any], dim: int, is_left: bool) -> list[tuple[int, int]]:
    sizes = [node.shape[dim] for node in nodes]
    longest = max(sizes)
    return [(longest - size, 0) if is_left else (0, longest - size) for size in sizes]


def _widened(node: TensorCollection, dim: int, before: int, after: int, fill: _Fill) -> Any:
    start = max(-before, 0)
    kept = TensorCollection.narrow(node, dim, start, node.shape[dim] - start + min(after, 0))
    sizes = [(*node.shape[:dim], max(n, 0), *node.shape[dim + 1 :]) for n in (before, after)]
    first, last = (TensorCollection.new_zeros(node, size) for size in sizes)
    for rows in (first, last):
        for path, entry in leaves(rows):
            if kind(entry)._numeric and not kind(entry)._whole and fill(path) != 0:
                TensorCollection.fill_(rows, path, fill(path))
    out = cat([first, kept, last], dim)
    out.names = node.names
    return out
