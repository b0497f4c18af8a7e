"""Padding a container to the sizes that it has on other processes."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from accelerate.utils import gather_object
from torch import Tensor

from tdinterop import TensorCollection, cat

_Path = tuple[str, ...]


def pad_across_processes(
    batch: TensorCollection, dim: int, fill: float, first: bool
) -> TensorCollection:
    """Pad `dim` of each dense tensor that has it, or whole rows where it is a batch dim."""
    own = dict(_sizes(batch, dim, (), 0))
    # One exchange for all keys, so that an entry may be ragged on some processes only.
    everyone = gather_object([own])
    out = batch.copy()
    for (path, axis), size in own.items():
        missing = max(sizes.get((path, axis), 0) for sizes in everyone) - size
        if missing and not path:
            out = _pad_rows(out, path, axis, missing, fill, first)
        elif missing and isinstance(out[path], TensorCollection):
            out[path] = _pad_rows(out[path], path, axis, missing, fill, first)
        elif missing:
            column = TensorCollection.column(out, path)
            pad = functools.partial(_pad, path=path, axis=axis, count=missing, first=first)
            masks = [column.valid_rows] if column.has_nulls else []
            if column.has_null_items:
                masks.append(pad(column.valid_items.view(out[path].shape), fill=True))
            values, valid = pad(column.data, fill=fill), tuple(masks) or None
            TensorCollection.set(out, path, values, spec=column.spec, valid=valid)
    return out


def _sizes(
    node: TensorCollection, dim: int, path: _Path, inherited: int
) -> Iterator[tuple[tuple[_Path, int], int]]:
    """The size of each axis that `dim` stands for, by the entry or container that owns it."""
    rank = len(node.batch_size)
    for key, entry in node.items():
        if isinstance(entry, TensorCollection):
            yield from _sizes(entry, dim, (*path, key), rank)
        elif isinstance(entry, Tensor):
            axis = dim if dim >= 0 else dim + entry.ndim
            if rank <= axis < entry.ndim:
                yield ((*path, key), axis), entry.shape[axis]
    # A negative dim never means the rows, or -1 would add some because of a label beside tokens.
    axes = {dim} if dim >= 0 else {tensor.ndim + dim for _, tensor in _dense(node)} - {0}
    for axis in range(inherited, rank):
        if axis in axes:
            yield (path, axis), node.batch_size[axis]


def _dense(node: TensorCollection) -> list[tuple[_Path, Tensor]]:
    return [
        ((key,) if isinstance(key, str) else key, entry)
        for key, entry in node.items(include_nested=True, leaves_only=True)
        if isinstance(entry, Tensor)
    ]


def _pad_rows(
    td: TensorCollection, path: _Path, axis: int, count: int, fill: float, first: bool
) -> TensorCollection:
    rows = TensorCollection.new_zeros(td, [*td.shape[:axis], count, *td.shape[axis + 1 :]])
    rows.names = td.names
    for key, tensor in _dense(rows):
        spec = TensorCollection.spec(rows, key)
        if spec is None or spec.logical is None:  # pad_index may be no code or time.
            _fill(tensor, fill, path + key)
    return cat([rows, td] if first else [td, rows], axis)


def _pad(tensor: Tensor, path: _Path, axis: int, count: int, fill: float, first: bool) -> Tensor:
    shape = [*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]]
    blank = _fill(tensor.new_empty(shape), fill, path)
    padded = torch.cat([blank, tensor] if first else [tensor, blank], axis)
    if type(tensor) not in (Tensor, torch.nn.Parameter):  # torch.cat drops a subclass.
        padded = padded.as_subclass(type(tensor))
        vars(padded).update(vars(tensor))
    return padded


def _fill(tensor: Tensor, fill: float, path: _Path) -> Tensor:
    if tensor.dtype == torch.bool:
        return tensor.fill_(fill == 1)  # The -100 for labels must not switch a mask on.
    if not (tensor.is_floating_point() or tensor.is_complex()):
        limits = torch.iinfo(tensor.dtype)
        if not limits.min <= fill <= limits.max or fill != int(fill):
            raise ValueError(
                f"pad_across_processes: {'.'.join(path)!r} is {tensor.dtype}, which cannot hold "
                f"the pad_index {fill}. Cast it, or pad it in a call of its own."
            )
    return tensor.fill_(fill)
