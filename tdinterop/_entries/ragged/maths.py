"""Operators and element-wise methods of ragged rows."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tdinterop._entries.casts import scalar_like
from tdinterop._entries.ragged.elementwise import elementwise
from tdinterop._entries.ragged.items import RaggedItems
from tdinterop._entries.writes import Writes
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._plans.indexing import whole_region

Operand: TypeAlias = complex | Tensor | RaggedItems
_OPERANDS = (int, float, complex, Tensor, RaggedItems, np.ndarray)


class RaggedMaths(RaggedItems):
    """An operand is a number, ragged rows of the same lengths, or a tensor that broadcasts."""

    __slots__ = ()

    __array_ufunc__ = None  # So that `array + rows` comes to `__radd__`.

    def __hash__(self) -> int:
        return id(self)  # As a tensor's is.

    def __bool__(self) -> NoReturn:
        raise BatchError("ragged rows have no truth value. Use any(), all(), len() or `is None`.")

    def _operate(self, fn: Callable[[Any, Any], Tensor], other: object) -> Self:
        other = other.item() if isinstance(other, np.generic) else other
        if isinstance(other, _OPERANDS):
            return elementwise(self, fn, [self, other])
        # For `==`, NotImplemented would make Python answer by identity.
        raise EntryTypeError(
            f"expected a number, a tensor or a RaggedTensor, got {type(other).__name__}. "
            "Labels and times are compared by td.column(key)."
        )

    def _update(self, fn: Callable[[Any, Any], Tensor], other: object) -> Self:
        """An operator in place, which reaches the container and the views."""
        # Autograd may need the old values after the write has replaced them.
        tracked = torch.is_grad_enabled() and any(
            getattr(operand, "requires_grad", False) for operand in (self, other)
        )
        old = elementwise(self, torch.clone, [self]) if tracked else self
        result = old._operate(fn, old if other is self else other)
        table = self._table()
        is_reshaped = (result._table() != table)[table[:, 0] > 0].any()
        if is_reshaped or not torch.can_cast(result.dtype, self.dtype):
            raise BatchError(
                f"expected a result that fits these {self.dtype} rows, got {result.dtype} or "
                "another shape. Use the operator that is not in place."
            )
        writes, cast = Writes(), self._with_values(result._values().to(self.dtype))
        self._write(whole_region(self.batch_size), cast, writes)
        writes.commit()
        return self

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate(operator.eq, other)

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate(operator.ne, other)

    def __lt__(self, other: Operand) -> Self:
        return self._operate(operator.lt, other)

    def __le__(self, other: Operand) -> Self:
        return self._operate(operator.le, other)

    def __gt__(self, other: Operand) -> Self:
        return self._operate(operator.gt, other)

    def __ge__(self, other: Operand) -> Self:
        return self._operate(operator.ge, other)

    def __add__(self, other: Operand) -> Self:
        return self._operate(operator.add, other)

    def __radd__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b + a, other)

    def __iadd__(self, other: Operand) -> Self:
        return self._update(operator.add, other)

    def __sub__(self, other: Operand) -> Self:
        return self._operate(operator.sub, other)

    def __rsub__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b - a, other)

    def __isub__(self, other: Operand) -> Self:
        return self._update(operator.sub, other)

    def __mul__(self, other: Operand) -> Self:
        return self._operate(operator.mul, other)

    def __rmul__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b * a, other)

    def __imul__(self, other: Operand) -> Self:
        return self._update(operator.mul, other)

    def __truediv__(self, other: Operand) -> Self:
        return self._operate(operator.truediv, other)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b / a, other)

    def __itruediv__(self, other: Operand) -> Self:
        return self._update(operator.truediv, other)

    def __floordiv__(self, other: Operand) -> Self:
        return self._operate(operator.floordiv, other)

    def __rfloordiv__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b // a, other)

    def __ifloordiv__(self, other: Operand) -> Self:
        return self._update(operator.floordiv, other)

    def __mod__(self, other: Operand) -> Self:
        return self._operate(operator.mod, other)

    def __rmod__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b % a, other)

    def __imod__(self, other: Operand) -> Self:
        return self._update(operator.mod, other)

    def __pow__(self, other: Operand) -> Self:
        return self._operate(operator.pow, other)

    def __rpow__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b**a, other)

    def __ipow__(self, other: Operand) -> Self:
        return self._update(operator.pow, other)

    def __and__(self, other: Operand) -> Self:
        return self._operate(operator.and_, other)

    def __rand__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b & a, other)

    def __iand__(self, other: Operand) -> Self:
        return self._update(operator.and_, other)

    def __or__(self, other: Operand) -> Self:
        return self._operate(operator.or_, other)

    def __ror__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b | a, other)

    def __ior__(self, other: Operand) -> Self:
        return self._update(operator.or_, other)

    def __xor__(self, other: Operand) -> Self:
        return self._operate(operator.xor, other)

    def __rxor__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b ^ a, other)

    def __ixor__(self, other: Operand) -> Self:
        return self._update(operator.xor, other)

    def __neg__(self) -> Self:
        return elementwise(self, torch.neg, [self])

    def __pos__(self) -> Self:
        return elementwise(self, torch.clone, [self])

    def __abs__(self) -> Self:
        return elementwise(self, torch.abs, [self])

    def __invert__(self) -> Self:
        return elementwise(self, torch.bitwise_not, [self])

    def abs(self) -> Self:
        """The absolute values.

        Examples:
            >>> RaggedTensor.from_list([torch.tensor([-1, 2]), torch.tensor([-3])]).abs().tolist()
            [[1, 2], [3]]
        """
        return elementwise(self, torch.abs, [self])

    def exp(self) -> Self:
        """The exponentials. See `abs` for an example."""
        return elementwise(self, torch.exp, [self])

    def log(self) -> Self:
        """The natural logarithms. See `abs` for an example."""
        return elementwise(self, torch.log, [self])

    def sqrt(self) -> Self:
        """The square roots. See `abs` for an example."""
        return elementwise(self, torch.sqrt, [self])

    def sigmoid(self) -> Self:
        """The logistic function of the values. See `abs` for an example."""
        return elementwise(self, torch.sigmoid, [self])

    def tanh(self) -> Self:
        """The hyperbolic tangents. See `abs` for an example."""
        return elementwise(self, torch.tanh, [self])

    def isnan(self) -> Self:
        """Which values are NaN. See `abs` for an example."""
        return elementwise(self, torch.isnan, [self])

    def isfinite(self) -> Self:
        """Which values are neither infinite nor NaN. See `abs` for an example."""
        return elementwise(self, torch.isfinite, [self])

    def where(self, condition: Tensor | RaggedItems, other: Operand) -> Self:
        """These items where `condition` holds, else those of `other`.

        Args:
            condition: Bools: ragged rows of the same lengths, or a tensor that broadcasts.
            other: A number, or an operand like the condition.

        Raises:
            RuntimeError: If an operand has other lengths, or does not broadcast.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 5]), torch.tensor([7])])
            >>> r.where(r > 1, 0).tolist()
            [[0, 5], [7]]
        """
        return elementwise(self, lambda t, c, o: torch.where(c, t, o), [self, condition, other])

    def masked_fill(self, mask: Tensor | RaggedItems, value: complex | Tensor) -> Self:
        """These items, with a number where `mask` holds.

        Args:
            mask: Bools: ragged rows of the same lengths, or a tensor that broadcasts.
            value: A number that the dtype can hold.

        Raises:
            RuntimeError: If the mask does not fit the rows, or the dtype cannot hold the value.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 5]), torch.tensor([7])])
            >>> r.masked_fill(r == 5, -100).tolist()
            [[1, -100], [7]]
        """
        fill = scalar_like(value, self._seen[1])
        return elementwise(self, lambda t, m, v: torch.where(m, v, t), [self, mask, fill])

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """Keep the items between two bounds.

        Args:
            min: The lower bound: a number, ragged rows of the same lengths, or one value a row.
            max: The upper bound, likewise.

        Raises:
            ValueError: If neither is given.
            RuntimeError: If a bound has other lengths, or does not broadcast.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 5]), torch.tensor([7])])
            >>> r.clamp(2, 6).tolist()
            [[2, 5], [6]]
        """
        return elementwise(self, clamp, [self, min, max])


def clamp(tensor: Tensor, low: Tensor | float | None, high: Tensor | float | None) -> Tensor:
    """`torch.clamp`, which by itself refuses a tensor for one bound and a number for the other."""
    if low is None and high is None:
        raise ArgumentError("give at least one of min and max.")
    if not isinstance(low, Tensor) and not isinstance(high, Tensor):
        return tensor.clamp(low, high)
    tensor = tensor if low is None else tensor.clamp_min(low)
    return tensor if high is None else tensor.clamp_max(high)
