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
from tdinterop.adapters.pandera._target import Target, any_within, leaves, spread


def function_of(check: Check) -> Any:
    """The check's function, as a partial with its arguments."""
    if check.groupby is not None:
        raise TypeError("groupby has no meaning for a container. Group inside the function")
    return TensorDictCheckBackend(check).check_fn  # type: ignore[no-untyped-call,unused-ignore]


def is_builtin(check: Check) -> bool:
    """Going by the function, since any check may be given any name."""
    return check.groupby is None and isinstance(function_of(check).func, Dispatcher)


def bad_values(target: Target, check: Check) -> Tensor | None:
    """A mask over the first dims of the entry that is true on failures; None if there are none."""
    function, nulls = function_of(check), target.nulls
    if isinstance(function.func, Dispatcher):
        passed = run_builtin(target, function.func.__name__, function.keywords)
    elif check.element_wise and check.name in ("no_nan", "no_inf") and target.numbers is not None:
        # Field's two flags are marked element-wise, yet their functions take only tensors.
        passed, nulls = function(target.comparable), None
    elif check.element_wise and isinstance(target.entry, TensorCollection):
        passed = _each_row(target.entry, function)
    elif check.element_wise:
        passed = over_present(target, [bool(function(value)) for value in present(target)])
    else:
        passed = _run_custom(target, function)
    if nulls is not None and not check.ignore_na:
        passed = _to_mask(passed, target.shape).to(nulls.device)
        return ~spread(passed, target.shape) | nulls if passed.ndim or passed else ~passed
    if passed is True:
        return None
    bad = ~_to_mask(passed, target.shape)
    if nulls is not None and (bad.ndim or not target.shape):
        bad = bad & any_within(~nulls, bad.ndim).to(bad.device)
    return bad if bad.any() else None


def bad_rows(td: TensorCollection, check: Check) -> Tensor | None:
    """The same for a function of the whole container: a mask of rows, or one bool."""
    function = function_of(check)
    passed = _each_row(td, function) if check.element_wise else function(td)
    bad = ~_row_mask(passed, td.batch_size)
    return bad.cpu() if bad.any() else None


def _run_custom(target: Target, function: Callable[[Any], Any]) -> Any:
    if isinstance(target.entry, TensorCollection):
        return _row_mask(function(target.entry), target.entry.batch_size)
    if target.numbers is None and not target.has_rows:
        return function(target.python[0]) if target.nulls is None else True
    argument: Any
    if target.numbers is None or target.is_readable:
        values = present(target)
        argument = np.fromiter(values, dtype=object, count=len(values))
    elif target.nulls is not None and len(target.shape) == 1:
        argument = target.numbers[~target.nulls]
    else:
        return function(target.entry if isinstance(target.entry, Tensor) else target.numbers)
    passed = _to_mask(function(argument), (len(argument),))
    return over_present(target, passed.cpu().numpy()) if passed.ndim else passed


def _each_row(td: TensorCollection, function: Callable[[Any], Any]) -> Tensor:
    rows = TensorCollection.unbind(TensorCollection.reshape(td, td.batch_size.numel()), 0)
    passed = [bool(function(row)) for row in rows]
    return torch.tensor(passed, dtype=torch.bool).reshape(td.batch_size)


def _row_mask(passed: Any, batch: torch.Size) -> Tensor:
    if isinstance(passed, RaggedTensor):
        passed = TensorDict(passed=passed, batch_size=batch)
    if isinstance(passed, TensorCollection) and passed.batch_size == batch:
        rows = torch.ones(batch, dtype=torch.bool)
        for target in leaves(passed):
            values = target.objects if target.numbers is None else target.numbers
            bad = ~_to_mask(values, None).reshape(target.shape)
            bad = bad if target.nulls is None else bad & ~target.nulls
            if bad.any():
                found = target.locate(bad)[0]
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
