"""A first schema, from an example."""

from __future__ import annotations

import math

import torch
from pandera.api.checks import Check
from pandera.tensordict import Tensor, TensorDictSchema

from tdinterop import TensorCollection
from tdinterop.adapters.pandera._target import Target, leaves, required


def infer_schema(td: TensorCollection) -> TensorDictSchema:
    """A schema that accepts `td` and any selection of its rows.

    It holds each entry's dtype and shape, whether it has nulls, the range of its numbers and
    its labels. The sizes of batch dims and the lengths of ragged rows are left open.

    Args:
        td: Rows that are known to be good, such as the training data.

    Raises:
        TypeError: If `td` is no container.

    Examples:
        >>> schema = infer_schema(TensorDict(age=[20, 60], batch_size=[2]))
        >>> invalid_rows(TensorDict(age=[35, 200], batch_size=[2]), schema).tolist()
        [False, True]
    """
    keys = {
        target.key: Tensor(
            dtype=None if target.numbers is None else target.numbers.dtype,
            shape=_shape(target),
            checks=_checks(target),
            nullable=target.nulls is not None or target.null_rows is not None,
        )
        for target in leaves(required(td))
    }
    return TensorDictSchema(keys=keys, batch_size=(None,) * td.ndim)


def _shape(target: Target) -> tuple[int | None, ...]:
    shape: list[int | None] = []
    for dim, size in enumerate(target.sizes()):
        if isinstance(size, torch.Tensor):
            seen = list(set(size[size >= 0].tolist()))
            shape.append(seen[0] if len(seen) == 1 and dim > len(target.batch) else None)
        else:
            shape.append(None if target.has_rows and dim < target.td.ndim else size)
    return tuple(shape)


def _checks(target: Target) -> list[Check]:
    if target.spec is not None and target.logical == "categorical":
        return [Check.isin(list(target.spec.labels))]
    if not target.is_plain or target.numbers is None:
        return []
    if target.numbers.is_complex() or target.numbers.dtype == torch.bool:
        return []
    numbers = target.comparable if target.nulls is None else target.comparable[~target.nulls]
    if not numbers.numel():
        return []
    offset = 2**63 if target.numbers.dtype == torch.uint64 else 0
    low, high = (end.item() + offset for end in torch.aminmax(numbers))
    checks = [Check.ge(low)] if math.isfinite(low) else []
    return [*checks, Check.le(high)] if math.isfinite(high) else checks
