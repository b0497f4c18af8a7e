"""Element-wise maths by name. A method that ends in `_` writes in place."""

from __future__ import annotations

import functools
import operator
from typing import Any, Self

import torch
from torch import Tensor

from tdinterop._entries.ragged.maths import clamp
from tdinterop._methods.combine import Operand, combine, combine_, lerp
from tdinterop._plans.ops import all_valid
from tdinterop._tree.node import Node


class MathsMethods(Node):
    """Python objects are left as they are. Rarer maths is `apply`'s."""

    __slots__ = ()

    def add(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`self + alpha * other`."""
        return combine(self, _scaled(operator.add, torch.add, alpha), other)

    def add_(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`add` in place."""
        return combine_(self, _scaled(operator.add, torch.add, alpha), other)

    def sub(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`self - alpha * other`."""
        return combine(self, _scaled(operator.sub, torch.sub, alpha), other)

    def sub_(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`sub` in place."""
        return combine_(self, _scaled(operator.sub, torch.sub, alpha), other)

    def mul(self, other: Operand) -> Self:
        """`self * other`."""
        return combine(self, operator.mul, other)

    def mul_(self, other: Operand) -> Self:
        """`mul` in place."""
        return combine_(self, operator.mul, other)

    def div(self, other: Operand, *, rounding_mode: str | None = None) -> Self:
        """`self / other`, rounded as `torch.div` does."""
        return combine(self, _divider(rounding_mode), other)

    def div_(self, other: Operand, *, rounding_mode: str | None = None) -> Self:
        """`div` in place."""
        return combine_(self, _divider(rounding_mode), other)

    def pow(self, exponent: Operand) -> Self:
        """`self ** exponent`."""
        return combine(self, torch.pow, exponent)

    def pow_(self, exponent: Operand) -> Self:
        """`pow` in place."""
        return combine_(self, torch.pow, exponent)

    def neg(self) -> Self:
        """`-self`."""
        return combine(self, torch.neg)

    def neg_(self) -> Self:
        """`neg` in place."""
        return combine_(self, torch.neg)

    def abs(self) -> Self:
        """The absolute values."""
        return combine(self, torch.abs)

    def abs_(self) -> Self:
        """`abs` in place."""
        return combine_(self, torch.abs)

    def exp(self) -> Self:
        """The exponentials."""
        return combine(self, torch.exp)

    def exp_(self) -> Self:
        """`exp` in place."""
        return combine_(self, torch.exp)

    def log(self) -> Self:
        """The natural logarithms."""
        return combine(self, torch.log)

    def log_(self) -> Self:
        """`log` in place."""
        return combine_(self, torch.log)

    def sqrt(self) -> Self:
        """The square roots."""
        return combine(self, torch.sqrt)

    def sqrt_(self) -> Self:
        """`sqrt` in place."""
        return combine_(self, torch.sqrt)

    def lerp(self, end: Operand, weight: Operand) -> Self:
        """`self + weight * (end - self)`."""
        return combine(self, lerp, end, weight)

    def lerp_(self, end: Operand, weight: Operand) -> Self:
        """`lerp` in place."""
        return combine_(self, lerp, end, weight)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """Keep the values between two bounds."""
        return combine(self, clamp, min, max)

    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """`clamp` in place."""
        return combine_(self, clamp, min, max)

    def clamp_min(self, min: Operand) -> Self:
        """Raise the values to a lower bound."""
        return combine(self, torch.clamp_min, min)

    def clamp_min_(self, min: Operand) -> Self:
        """`clamp_min` in place."""
        return combine_(self, torch.clamp_min, min)

    def clamp_max(self, max: Operand) -> Self:
        """Lower the values to an upper bound."""
        return combine(self, torch.clamp_max, max)

    def clamp_max_(self, max: Operand) -> Self:
        """`clamp_max` in place."""
        return combine_(self, torch.clamp_max, max)

    def maximum(self, other: Operand) -> Self:
        """The greater of each pair of values."""
        return combine(self, _maximum, other)

    def maximum_(self, other: Operand) -> Self:
        """`maximum` in place."""
        return combine_(self, _maximum, other)

    def minimum(self, other: Operand) -> Self:
        """The lesser of each pair of values."""
        return combine(self, _minimum, other)

    def minimum_(self, other: Operand) -> Self:
        """`minimum` in place."""
        return combine_(self, _minimum, other)

    def isnan(self) -> Self:
        """Which values are NaN, as those in a float's null slots are."""
        return combine(self, torch.isnan, on_valid=all_valid)

    def isfinite(self) -> Self:
        """Which values are neither infinite nor NaN."""
        return combine(self, torch.isfinite)


def _scaled(plain: Any, fn: Any, alpha: complex) -> Any:
    # The plain operators are the ones that `combine` can run on whole lists.
    return plain if type(alpha) is int and alpha == 1 else functools.partial(fn, alpha=alpha)


def _divider(mode: str | None) -> Any:
    return operator.truediv if mode is None else functools.partial(torch.div, rounding_mode=mode)


def _maximum(tensor: Tensor, other: Tensor | float) -> Tensor:
    return tensor.maximum(other) if isinstance(other, Tensor) else tensor.clamp_min(other)


def _minimum(tensor: Tensor, other: Tensor | float) -> Tensor:
    return tensor.minimum(other) if isinstance(other, Tensor) else tensor.clamp_max(other)
