"""Lightning's collectives, for data that holds containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from tdinterop import RaggedTensor, TensorCollection, UnbatchedTensor, distributed
from tdinterop.adapters._values import replace_values, with_type_of
from tdinterop.adapters.lightning._search import has_container

_Call = Callable[[Any], Any]


def all_gather(data: Any, stock: _Call, strategy: Any, group: Any, sync_grads: bool) -> Any:
    """`stock(data)`, except that a container gains a batch dim where a tensor gains a dim."""

    def gather(container: TensorCollection) -> TensorCollection:
        mine = container.to(strategy.root_device)
        if _is_alone(strategy):
            # Whether a lone process adds the dim depends on the strategy.
            return mine[None] if stock(torch.zeros(())).ndim else mine
        try:
            everyone: TensorCollection = distributed.all_gather(mine[None], group=group)
        except RuntimeError as error:
            error.add_note(
                "Lightning's all_gather stacks the ranks, so their batch sizes must agree. "
                "tdinterop.distributed.all_gather joins any numbers of rows."
            )
            raise
        if sync_grads:
            _attach_gradients(everyone, mine, stock)
        return everyone

    return _route(data, gather, stock)


def all_reduce(data: Any, stock: _Call, strategy: Any, group: Any, op: Any) -> Any:
    """`stock(data)`, except that a container's ragged rows are reduced too."""
    if op is None or isinstance(op, str):
        op = (op or "sum").lower()
        op = {"avg": "mean", "product": "prod"}.get(op, op)

    def reduce(container: TensorCollection) -> TensorCollection:
        mine = container.to(strategy.root_device)
        return mine if _is_alone(strategy) else distributed.all_reduce(mine, op, group=group)

    return _route(data, reduce, stock)


def _is_alone(strategy: Any) -> bool:
    # Not torch's world size: one rank of a job may run a Trainer of its own.
    return getattr(strategy, "world_size", 1) == 1


def _route(data: Any, ours: _Call, stock: _Call) -> Any:
    if not has_container(data):
        return stock(data)
    return apply_to_collection(
        data,
        (TensorCollection, Tensor, np.ndarray, int, float),
        lambda item: ours(item) if isinstance(item, TensorCollection) else stock(item),
    )


def _attach_gradients(everyone: TensorCollection, mine: TensorCollection, stock: _Call) -> None:
    """Gather the floats again, through autograd. Every rank makes the same calls in one order."""
    for key in sorted(everyone.keys(include_nested=True, leaves_only=True), key=str):
        entry = everyone.get(key)
        if isinstance(entry, UnbatchedTensor):
            replace_values(everyone, key, UnbatchedTensor(mine[key]))
        elif isinstance(entry, Tensor) and _is_differentiable(entry.dtype):
            replace_values(everyone, key, with_type_of(stock(mine[key]), entry))
        elif isinstance(entry, RaggedTensor) and _is_differentiable(entry.dtype):
            rows = _gather_rows(entry, mine[None].get(key, as_list=True), stock)
            replace_values(everyone, key, rows)


def _gather_rows(like: RaggedTensor, mine: Any, stock: _Call) -> RaggedTensor:
    if not like.batch_size.numel():
        return like
    by_rank = [_flat_rows(like[rank]) for rank in range(len(like))]
    sizes = [[row.numel() for row in rows] for rows in by_rank]
    flat = torch.cat([row.reshape(-1) for row in _flat_rows(mine)])
    gathered = stock(torch.nn.functional.pad(flat, (0, max(map(sum, sizes)) - len(flat))))
    rows = [
        with_type_of(piece.view(row.shape), row)
        for values, counts, old in zip(gathered, sizes, by_rank, strict=True)
        for piece, row in zip(values[: sum(counts)].split(counts), old, strict=True)
    ]
    nested: list[Any] = rows
    for size in reversed(like.batch_size[1:]):
        nested = [nested[start : start + size] for start in range(0, len(nested), size)]
    return RaggedTensor.from_list(nested, like.batch_size)


def _flat_rows(rows: Any) -> list[Tensor]:
    if isinstance(rows, Tensor):
        return [rows]
    parts = rows.unbind() if isinstance(rows, RaggedTensor) else rows
    return [row for part in parts for row in _flat_rows(part)]


def _is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
