"""Running one Check on an entry or on a whole container."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pandera.api.checks import Check
from pandera.api.function_dispatch import Dispatcher
from pandera.backends.tensordict.checks import TensorDictCheckBackend
from torch import Tensor

from tdinterop import RaggedTensor, TensorCollection, TensorDict
from tdinterop.adapters.pandera._builtins import over_present, present, run_builtin
from tdinterop.adapters.pandera._column import Column, Methods, any_within, leaves, spread


def function_of(check: Check) -> Any:
    """The check's function, as a partial with its arguments."""
    if check.groupby is not None:
        raise TypeError("groupby has no meaning for a container. Group inside the function")
    return TensorDictCheckBackend(check).check_fn  # type: ignore[no-untyped-call,unused-ignore]


def is_builtin(check: Check) -> bool:
    """Going by the function, since any check may be given any name."""
    return check.groupby is None and isinstance(function_of(check).func, Dispatcher)


def bad_values(column: Column, check: Check) -> Tensor | None:
    """A mask over the first dims of the entry that is true on failures; None if there are none."""
    function, nulls = function_of(check), column.nulls
    if isinstance(function.func, Dispatcher):
        passed = run_builtin(column, function.func.__name__, function.keywords)
    elif check.element_wise and check.name in ("no_nan", "no_inf") and column.numbers is not None:
        # Field's two flags are marked element-wise, yet their functions take only tensors.
        passed, nulls = function(column.comparable), None
    elif check.element_wise and isinstance(column.entry, TensorCollection):
        passed = _each_row(column.entry, function)
    elif check.element_wise:
        passed = over_present(column, [bool(function(value)) for value in present(column)])
    else:
        passed = _run_custom(column, function)
    if nulls is not None and not check.ignore_na:
        passed = _to_mask(passed, column.shape).to(nulls.device)
        return ~spread(passed, column.shape) | nulls if passed.ndim or passed else ~passed
    if passed is True:
        return None
    bad = ~_to_mask(passed, column.shape)
    if nulls is not None and (bad.ndim or not column.shape):
        bad = bad & any_within(~nulls, bad.ndim).to(bad.device)
    return bad if bad.any() else None


def bad_rows(td: TensorCollection, check: Check) -> Tensor | None:
    """The same for a function of the whole container: a mask of rows, or one bool."""
    function = function_of(check)
    passed = _each_row(td, function) if check.element_wise else function(td)
    bad = ~_row_mask(passed, td.batch_size)
    return bad.cpu() if bad.any() else None


def _run_custom(column: Column, function: Callable[[Any], Any]) -> Any:
    if isinstance(column.entry, TensorCollection):
        return _row_mask(function(column.entry), column.entry.batch_size)
    if column.numbers is None and not column.has_rows:
        return function(column.python[0]) if column.nulls is None else True
    argument: Any
    if column.numbers is None or column.is_readable:
        values = present(column)
        argument = np.fromiter(values, dtype=object, count=len(values))
    elif column.nulls is not None and len(column.shape) == 1:
        argument = column.numbers[~column.nulls]
    else:
        return function(column.entry if isinstance(column.entry, Tensor) else column.numbers)
    passed = _to_mask(function(argument), (len(argument),))
    return over_present(column, passed.cpu().numpy()) if passed.ndim else passed


def _each_row(td: TensorCollection, function: Callable[[Any], Any]) -> Tensor:
    rows = Methods.unbind(Methods.reshape(td, td.batch_size.numel()), 0)
    passed = [bool(function(row)) for row in rows]
    return torch.tensor(passed, dtype=torch.bool).reshape(td.batch_size)


def _row_mask(passed: Any, batch: torch.Size) -> Tensor:
    if isinstance(passed, RaggedTensor):
        passed = TensorDict(passed=passed, batch_size=batch)
    if isinstance(passed, TensorCollection) and passed.batch_size == batch:
        rows = torch.ones(batch, dtype=torch.bool)
        for column in leaves(passed):
            values = column.objects if column.numbers is None else column.numbers
            bad = ~_to_mask(values, None).reshape(column.shape)
            bad = bad if column.nulls is None else bad & ~column.nulls
            if bad.any():
                found = column.locate(bad)[0]
                if found is None:
                    return torch.tensor(False)
                rows &= ~found
        return rows
    mask = _to_mask(passed, None)
    if mask.ndim and mask.shape[: len(batch)] != batch:
        raise ValueError(
            f"it gave the shape {list(mask.shape)}. Return one bool, or bools whose shape starts "
            f"with {list(batch)}"
        )
    return ~any_within(~mask, len(batch))


def _to_mask(passed: Any, shape: tuple[int, ...] | None) -> Tensor:
    if not isinstance(passed, Tensor):
        array = np.array(passed)
        if array.dtype != bool and array.size:
            raise TypeError(f"it gave {type(passed).__name__}. Return bools")
        passed = torch.from_numpy(array.astype(bool))
    mask: Tensor = passed.as_subclass(Tensor)
    if mask.dtype != torch.bool:
        raise TypeError(f"it gave {mask.dtype}. Return bools")
    if shape is not None and mask.shape != shape[: mask.ndim]:
        # It is not laid out as the entry is, so it cannot say which rows fail.
        return mask.all()
    return mask
