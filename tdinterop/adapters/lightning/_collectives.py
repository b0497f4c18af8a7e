"""Lightning's collectives, for data that holds containers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
from lightning.pytorch.strategies import Strategy
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.distributed import ProcessGroup

from tdinterop import Column, TensorCollection, distributed, find_containers

_Call = Callable[[Any], Any]


def all_gather(
    data: Any,
    stock: _Call,
    strategy: Strategy | FabricStrategy,
    group: ProcessGroup | None,
    sync_grads: bool,
) -> Any:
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


def all_reduce(
    data: Any,
    stock: _Call,
    strategy: Strategy | FabricStrategy,
    group: ProcessGroup | None,
    op: Any,
) -> Any:
    """`stock(data)`, except that a container's ragged rows are reduced too."""
    if op is None or isinstance(op, str):
        op = (op or "sum").lower()
        op = {"avg": "mean", "product": "prod"}.get(op, op)

    def reduce(container: TensorCollection) -> TensorCollection:
        mine = container.to(strategy.root_device)
        return mine if _is_alone(strategy) else distributed.all_reduce(mine, op, group=group)

    return _route(data, reduce, stock)


def _is_alone(strategy: Strategy | FabricStrategy) -> bool:
    # Not torch's world size: one rank of a job may run a Trainer of its own.
    return getattr(strategy, "world_size", 1) == 1


def _route(data: Any, ours: _Call, stock: _Call) -> Any:
    if not find_containers(data):
        return stock(data)
    return apply_to_collection(
        data,
        (TensorCollection, Tensor, np.ndarray, int, float),
        lambda item: ours(item) if isinstance(item, TensorCollection) else stock(item),
    )


def _attach_gradients(everyone: TensorCollection, mine: TensorCollection, stock: _Call) -> None:
    """Gather the floats again, through autograd. Every rank makes the same calls in one order."""
    for key in sorted(everyone.keys(include_nested=True, leaves_only=True), key=str):
        column = TensorCollection.column(everyone, key)
        if column.dtype is None:
            continue
        if not column.follows_rows:
            everyone[key] = column.replace(mine[key])
        elif column.dtype.is_floating_point or column.dtype.is_complex:
            own = TensorCollection.column(mine, key).values
            assert own is not None
            everyone[key] = _gather_values(column, own, stock)


def _gather_values(column: Column, own: Tensor, stock: _Call) -> Column:
    """`column` with each rank's numbers, which are padded to one length for the collective."""
    if not column.is_ragged:
        return column.replace(stock(own).reshape(-1))
    sizes = column.sizes
    if not sizes.numel():
        return column
    counts = sizes.prod(-1).reshape(len(column), -1).sum(1).tolist()
    gathered = stock(torch.nn.functional.pad(own, (0, max(counts) - len(own))))
    return column.replace(torch.cat([row[:n] for row, n in zip(gathered, counts, strict=True)]))
