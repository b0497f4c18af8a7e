"""A first schema, from an example."""

from __future__ import annotations

import math

import torch
from pandera.api.checks import Check
from pandera.tensordict import Tensor, TensorDictSchema

from tdinterop import TensorCollection
from tdinterop.adapters.pandera._column import Column, leaves, required


def infer_schema(td: TensorCollection) -> TensorDictSchema:
    """A schema that accepts `td` and any selection of its rows.

    It holds each entry's dtype and shape, whether it has nulls, the range of its numbers and
    its labels. The sizes of batch dims and the lengths of ragged rows are left open.
    """
    keys = {
        column.key: Tensor(
            dtype=None if column.numbers is None else column.numbers.dtype,
            shape=_shape(column),
            checks=_checks(column),
            nullable=column.nulls is not None or column.null_rows is not None,
        )
        for column in leaves(required(td))
    }
    return TensorDictSchema(keys=keys, batch_size=(None,) * td.ndim)


def _shape(column: Column) -> tuple[int | None, ...]:
    shape: list[int | None] = []
    for dim, size in enumerate(column.sizes()):
        if isinstance(size, torch.Tensor):
            seen = list(set(size[size >= 0].tolist()))
            shape.append(seen[0] if len(seen) == 1 and dim > len(column.batch) else None)
        else:
            shape.append(None if column.has_rows and dim < column.td.ndim else size)
    return tuple(shape)


def _checks(column: Column) -> list[Check]:
    if column.spec is not None and column.logical == "categorical":
        return [Check.isin(list(column.spec.labels))]
    if not column.is_plain or column.numbers is None:
        return []
    if column.numbers.is_complex() or column.numbers.dtype == torch.bool:
        return []
    numbers = column.comparable if column.nulls is None else column.comparable[~column.nulls]
    if not numbers.numel():
        return []
    offset = 2**63 if column.numbers.dtype == torch.uint64 else 0
    low, high = (end.item() + offset for end in torch.aminmax(numbers))
    checks = [Check.ge(low)] if math.isfinite(low) else []
    return [*checks, Check.le(high)] if math.isfinite(high) else checks
