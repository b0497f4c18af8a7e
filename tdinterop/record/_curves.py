"""Reading and writing between two samples.

`a` is the older sample, `b` the newer, `s` the time since `a`, and `dt` the time between them.
An extrapolation gives the new `(a, b)` for a value `x` at `s`. Unknown keywords are ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Pair: TypeAlias = tuple[Tensor, Tensor]
Adjust: TypeAlias = Callable[[Tensor], Tensor] | None


def interp_previous(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """The older sample."""
    return a


def interp_next(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """The newer sample."""
    return b


def interp_nearest(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """The closer sample. A tie goes to the older."""
    return torch.where(s > dt / 2, b, a)


def interp_linear(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """The line from `a` to `b`."""
    a = _inexact(a, s)
    return torch.addcmul(a, _inexact(b, s) - a, s, value=1 / dt)


def interp_expdecay(
    a: Tensor, b: Tensor, s: Tensor, dt: float, *, time_constant: float | Tensor, **_: Any
) -> Tensor:
    """The older sample after its decay: `a * exp(-s / time_constant)`."""
    return a * torch.exp(s / -time_constant)


def interp_expratedecay(
    a: Tensor, b: Tensor, s: Tensor, dt: float, *, rate_constant: float | Tensor, **_: Any
) -> Tensor:
    """The older sample after its decay: `a * exp(-s * rate_constant)`."""
    return a * torch.exp(s * -rate_constant)


def extrap_previous(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Replace the older sample."""
    return x, b


def extrap_next(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Replace the newer sample."""
    return a, x


def extrap_neighbors(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Replace both samples."""
    return x, x


def extrap_nearest(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Replace the closer sample. A tie goes to the older."""
    newer = s > dt / 2
    return torch.where(newer, a, x), torch.where(newer, x, b)


def extrap_linear_forward(
    x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, *, adjust: Adjust = None, **_: Any
) -> Pair:
    """Keep `a`, or `adjust(a)`, and move `b` so that the line goes through `x`."""
    a = a if adjust is None else adjust(a)
    return a, interp_linear(a, x, dt / s, 1.0)


def extrap_linear_backward(
    x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, *, adjust: Adjust = None, **_: Any
) -> Pair:
    """Keep `b`, or `adjust(b)`, and move `a` so that the line goes through `x`."""
    b = b if adjust is None else adjust(b)
    return interp_linear(b, x, dt / (dt - s), 1.0), b


def extrap_expdecay(
    x: Tensor,
    s: Tensor,
    a: Tensor,
    b: Tensor,
    dt: float,
    *,
    time_constant: float | Tensor,
    **_: Any,
) -> Pair:
    """Both ends of the decay through `x` that has this time constant."""
    return extrap_expratedecay(x, s, a, b, dt, rate_constant=1 / time_constant)


def extrap_expratedecay(
    x: Tensor,
    s: Tensor,
    a: Tensor,
    b: Tensor,
    dt: float,
    *,
    rate_constant: float | Tensor,
    **_: Any,
) -> Pair:
    """Both ends of the decay through `x` that has this rate."""
    return x * torch.exp(s * rate_constant), x * torch.exp((s - dt) * rate_constant)


def _inexact(sample: Tensor, s: Tensor) -> Tensor:
    # Bools have no difference, and that of unsigned ints wraps round.
    return sample if sample.is_floating_point() or sample.is_complex() else sample.to(s.dtype)
