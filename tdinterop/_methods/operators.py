"""Python's operators."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from tdinterop._disguises.dataset import AsDataset
from tdinterop._entries.equality import same_object
from tdinterop._errors import BatchError
from tdinterop._methods.combine import Operand, combine, combine_, is_operand
from tdinterop._tree.node import Node, home_of


class OperatorMethods(Node, AsDataset):
    """All are element-wise. Containers pair by key; a tensor broadcasts against the batch dims."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that `array + td` comes to `__radd__`.

    def _operate(self, fn: Callable[..., Tensor], other: object, **options: Any) -> Self:
        return combine(self, fn, other, **options) if is_operand(other) else NotImplemented

    def __bool__(self) -> NoReturn:
        raise BatchError(
            "a container has no truth value. Use all(), any(), is_empty() or `is None`. "
            "Accelerate's debug mode compares batches this way: pass it to_dict(). "
            "torch.onnx.export and Lightning's to_onnx need it in a tuple: (td,)."
        )

    def __eq__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate(operator.eq, other, on_objects=same_object, home=home_of(self))

    def __ne__(self, other: object) -> Self:  # type: ignore[override]
        return self._operate(
            operator.ne, other, on_objects=lambda a, b: not same_object(a, b), home=home_of(self)
        )

    def __lt__(self, other: Operand) -> Self:
        return self._operate(operator.lt, other)

    def __le__(self, other: Operand) -> Self:
        return self._operate(operator.le, other)

    def __gt__(self, other: Operand) -> Self:
        return self._operate(operator.gt, other)

    def __ge__(self, other: Operand) -> Self:
        return self._operate(operator.ge, other)

    def __neg__(self) -> Self:
        return combine(self, torch.neg)

    def __pos__(self) -> Self:
        return combine(self, torch.clone)

    def __abs__(self) -> Self:
        return combine(self, torch.abs)

    def __invert__(self) -> Self:
        return combine(self, torch.bitwise_not)

    def __add__(self, other: Operand) -> Self:  # type: ignore[override]
        return self._operate(operator.add, other)

    def __radd__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b + a, other)

    def __iadd__(self, other: Operand) -> Self:  # type: ignore[override]
        return combine_(self, operator.add, other)

    def __sub__(self, other: Operand) -> Self:
        return self._operate(operator.sub, other)

    def __rsub__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b - a, other)

    def __isub__(self, other: Operand) -> Self:
        return combine_(self, operator.sub, other)

    def __mul__(self, other: Operand) -> Self:
        return self._operate(operator.mul, other)

    def __rmul__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b * a, other)

    def __imul__(self, other: Operand) -> Self:
        return combine_(self, operator.mul, other)

    def __truediv__(self, other: Operand) -> Self:
        return self._operate(operator.truediv, other)

    def __rtruediv__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b / a, other)

    def __itruediv__(self, other: Operand) -> Self:
        return combine_(self, operator.truediv, other)

    def __floordiv__(self, other: Operand) -> Self:
        return self._operate(operator.floordiv, other)

    def __rfloordiv__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b // a, other)

    def __ifloordiv__(self, other: Operand) -> Self:
        return combine_(self, operator.floordiv, other)

    def __mod__(self, other: Operand) -> Self:
        return self._operate(operator.mod, other)

    def __rmod__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b % a, other)

    def __imod__(self, other: Operand) -> Self:
        return combine_(self, operator.mod, other)

    def __pow__(self, other: Operand) -> Self:
        return self._operate(operator.pow, other)

    def __rpow__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b**a, other)

    def __ipow__(self, other: Operand) -> Self:
        return combine_(self, operator.pow, other)

    def __and__(self, other: Operand) -> Self:
        return self._operate(operator.and_, other)

    def __rand__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b & a, other)

    def __iand__(self, other: Operand) -> Self:
        return combine_(self, operator.and_, other)

    def __or__(self, other: Operand) -> Self:
        return self._operate(operator.or_, other)

    def __ror__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b | a, other)

    def __ior__(self, other: Operand) -> Self:
        return combine_(self, operator.or_, other)

    def __xor__(self, other: Operand) -> Self:
        return self._operate(operator.xor, other)

    def __rxor__(self, other: Operand) -> Self:
        return self._operate(lambda a, b: b ^ a, other)

    def __ixor__(self, other: Operand) -> Self:
        return combine_(self, operator.xor, other)
