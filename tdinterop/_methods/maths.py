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
        """`self + alpha * other`, for every entry of numbers.

        Python objects, codes and times stay as they are. A result is null where an operand is.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container, whose
                entries pair with these by key.
            alpha: Multiplies `other`.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
            TypeError: If `other` is none of these.

        Examples:
            >>> td = TensorDict(x=[[1, 2], [3]], name=["a", "b"], batch_size=[2])
            >>> td.add(torch.tensor([10, 20])).decode()
            [{'x': [11, 12], 'name': 'a'}, {'x': [23], 'name': 'b'}]
        """
        return combine(self, _scaled(operator.add, torch.add, alpha), other)

    def add_(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`add` in place. If one entry is refused, none is written.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.
            alpha: Multiplies `other`.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.

        Examples:
            >>> td = TensorDict(x=[1, 2, 3], batch_size=[3])
            >>> _ = td[1:].add_(5, alpha=2)
            >>> td["x"]
            tensor([ 1, 12, 13])
        """
        return combine_(self, _scaled(operator.add, torch.add, alpha), other)

    def sub(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`self - alpha * other`. See `add` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.
            alpha: Multiplies `other`.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, _scaled(operator.sub, torch.sub, alpha), other)

    def sub_(self, other: Operand, *, alpha: complex = 1) -> Self:
        """`sub` in place. See `add_` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.
            alpha: Multiplies `other`.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, _scaled(operator.sub, torch.sub, alpha), other)

    def mul(self, other: Operand) -> Self:
        """`self * other`. See `add` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, operator.mul, other)

    def mul_(self, other: Operand) -> Self:
        """`mul` in place. See `add_` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, operator.mul, other)

    def div(self, other: Operand, *, rounding_mode: str | None = None) -> Self:
        """`self / other`, rounded as `torch.div` does. See `add` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.
            rounding_mode: None for true division, "floor" to round down, or "trunc" towards zero.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, _divider(rounding_mode), other)

    def div_(self, other: Operand, *, rounding_mode: str | None = None) -> Self:
        """`div` in place. See `add_` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.
            rounding_mode: None for true division, "floor" to round down, or "trunc" towards zero.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, _divider(rounding_mode), other)

    def pow(self, exponent: Operand) -> Self:
        """`self ** exponent`. See `add` for an example.

        Args:
            exponent: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, torch.pow, exponent)

    def pow_(self, exponent: Operand) -> Self:
        """`pow` in place. See `add_` for an example.

        Args:
            exponent: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, torch.pow, exponent)

    def neg(self) -> Self:
        """`-self`. See `abs` for an example.

        Raises:
            RuntimeError: If an entry holds bools.
        """
        return combine(self, torch.neg)

    def neg_(self) -> Self:
        """`neg` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds bools.
        """
        return combine_(self, torch.neg)

    def abs(self) -> Self:
        """The absolute values. Python objects, codes, times and nulls stay as they are.

        Examples:
            >>> td = TensorDict(x=[[-1, 2], [-3]], name=["a", "b"], batch_size=[2])
            >>> td.abs().decode()
            [{'x': [1, 2], 'name': 'a'}, {'x': [3], 'name': 'b'}]
        """
        return combine(self, torch.abs)

    def abs_(self) -> Self:
        """`abs` in place.

        Examples:
            >>> td = TensorDict(x=[-1, -2, -3], batch_size=[3])
            >>> _ = td[1:].abs_()
            >>> td["x"]
            tensor([-1,  2,  3])
        """
        return combine_(self, torch.abs)

    def exp(self) -> Self:
        """The exponentials. See `abs` for an example."""
        return combine(self, torch.exp)

    def exp_(self) -> Self:
        """`exp` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.exp)

    def log(self) -> Self:
        """The natural logarithms. See `abs` for an example."""
        return combine(self, torch.log)

    def log_(self) -> Self:
        """`log` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.log)

    def sqrt(self) -> Self:
        """The square roots. See `abs` for an example."""
        return combine(self, torch.sqrt)

    def sqrt_(self) -> Self:
        """`sqrt` in place. See `abs_` for an example.

        Raises:
            RuntimeError: If an entry holds integers or bools.
        """
        return combine_(self, torch.sqrt)

    def lerp(self, end: Operand, weight: Operand) -> Self:
        """`self + weight * (end - self)`.

        Args:
            end: A number, a tensor that broadcasts to the batch size, or a container.
            weight: 0 gives these values, and 1 gives `end`. It may be any such operand too.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or an entry holds integers or bools.

        Examples:
            >>> average, latest = TensorDict(w=[0.0, 8.0]), TensorDict(w=[4.0, 4.0])
            >>> average.lerp(latest, 0.25)["w"].tolist()
            [1.0, 7.0]
        """
        return combine(self, lerp, end, weight)

    def lerp_(self, end: Operand, weight: Operand) -> Self:
        """`lerp` in place. See `lerp` for an example.

        Args:
            end: A number, a tensor that broadcasts to the batch size, or a container.
            weight: 0 keeps these values, and 1 gives `end`. It may be any such operand too.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or an entry holds integers or bools.
        """
        return combine_(self, lerp, end, weight)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """Keep the values between two bounds.

        Args:
            min: The lower bound: a number, a tensor that broadcasts to the batch size, or a
                container.
            max: The upper bound, likewise.

        Raises:
            ValueError: If neither is given.
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.

        Examples:
            >>> td = TensorDict(x=[[-5, 5], [9]], batch_size=[2])
            >>> td.clamp(0, torch.tensor([1, 2]))["x"].tolist()
            [[0, 1], [2]]
        """
        return combine(self, clamp, min, max)

    def clamp_(self, min: Operand | None = None, max: Operand | None = None) -> Self:
        """`clamp` in place. See `clamp` for an example.

        Args:
            min: The lower bound: a number, a tensor that broadcasts to the batch size, or a
                container.
            max: The upper bound, likewise.

        Raises:
            ValueError: If neither is given.
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, clamp, min, max)

    def clamp_min(self, min: Operand) -> Self:
        """Raise the values to a lower bound. See `clamp` for an example.

        Args:
            min: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, torch.clamp_min, min)

    def clamp_min_(self, min: Operand) -> Self:
        """`clamp_min` in place. See `clamp` for an example.

        Args:
            min: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, torch.clamp_min, min)

    def clamp_max(self, max: Operand) -> Self:
        """Lower the values to an upper bound. See `clamp` for an example.

        Args:
            max: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, torch.clamp_max, max)

    def clamp_max_(self, max: Operand) -> Self:
        """`clamp_max` in place. See `clamp` for an example.

        Args:
            max: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, torch.clamp_max, max)

    def maximum(self, other: Operand) -> Self:
        """The greater of each pair of values. See `add` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, _maximum, other)

    def maximum_(self, other: Operand) -> Self:
        """`maximum` in place. See `add_` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, _maximum, other)

    def minimum(self, other: Operand) -> Self:
        """The lesser of each pair of values. See `add` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast.
        """
        return combine(self, _minimum, other)

    def minimum_(self, other: Operand) -> Self:
        """`minimum` in place. See `add_` for an example.

        Args:
            other: A number, a tensor that broadcasts to the batch size, or a container.

        Raises:
            KeyError: If a container has other keys.
            RuntimeError: If an operand does not broadcast, or a result does not fit its dtype.
        """
        return combine_(self, _minimum, other)

    def isnan(self) -> Self:
        """Which values are NaN, as those in a float's null slots are.

        Examples:
            >>> td = TensorDict(batch_size=[2]).set("x", [1.0, 2.0], valid=[True, False])
            >>> td.isnan()["x"]
            tensor([False,  True])
        """
        return combine(self, torch.isnan, on_valid=all_valid)

    def isfinite(self) -> Self:
        """Which values are neither infinite nor NaN. A null stays null.

        Examples:
            >>> TensorDict(loss=[0.5, float("inf")], batch_size=[2]).isfinite()["loss"]
            tensor([ True, False])
        """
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
