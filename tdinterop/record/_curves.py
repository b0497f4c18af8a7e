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
    """Read the older of the two samples around a time.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b, s = torch.tensor([8.0, 4.0, 0.25])
        >>> interp_previous(a, b, s, 1.0).item()
        8.0
    """
    return a


def interp_next(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """Read the newer of the two samples around a time.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b, s = torch.tensor([8.0, 4.0, 0.25])
        >>> interp_next(a, b, s, 1.0).item()
        4.0
    """
    return b


def interp_nearest(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """Read the closer of the two samples around a time. A tie goes to the older.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b = torch.tensor([8.0, 4.0])
        >>> interp_nearest(a, b, torch.tensor([0.25, 0.5, 0.75]), 1.0).tolist()
        [8.0, 8.0, 4.0]
    """
    return torch.where(s > dt / 2, b, a)


def interp_linear(a: Tensor, b: Tensor, s: Tensor, dt: float, **_: Any) -> Tensor:
    """Read on the line from `a` to `b`.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b, s = torch.tensor([8.0, 4.0, 0.25])
        >>> interp_linear(a, b, s, 1.0).item()
        7.0
    """
    a = _inexact(a, s)
    return torch.addcmul(a, _inexact(b, s) - a, s, value=1 / dt)


def interp_expdecay(
    a: Tensor, b: Tensor, s: Tensor, dt: float, *, time_constant: float | Tensor, **_: Any
) -> Tensor:
    """Read the older sample after its decay: `a * exp(-s / time_constant)`.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        time_constant: The time in which a value falls by a factor of e.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b, s = torch.tensor([8.0, 4.0, 0.25])
        >>> round(interp_expdecay(a, b, s, 1.0, time_constant=0.25).item(), 2)
        2.94
    """
    return a * torch.exp(s / -time_constant)


def interp_expratedecay(
    a: Tensor, b: Tensor, s: Tensor, dt: float, *, rate_constant: float | Tensor, **_: Any
) -> Tensor:
    """Read the older sample after its decay: `a * exp(-s * rate_constant)`.

    Args:
        a: The older sample.
        b: The newer sample.
        s: The time since the older sample.
        dt: The time between the two samples.
        rate_constant: The decay per unit of time, 1 over the time constant.
        **_: Other keywords, which are ignored.

    Examples:
        >>> a, b, s = torch.tensor([8.0, 4.0, 0.25])
        >>> round(interp_expratedecay(a, b, s, 1.0, rate_constant=4.0).item(), 2)
        2.94
    """
    return a * torch.exp(s * -rate_constant)


def extrap_previous(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Write a value in place of the older of the two samples around its time.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_previous(x, s, a, b, 1.0)]
        [5.0, 2.0]
    """
    return x, b


def extrap_next(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Write a value in place of the newer of the two samples around its time.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_next(x, s, a, b, 1.0)]
        [8.0, 5.0]
    """
    return a, x


def extrap_neighbors(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Write a value in place of both samples around its time.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_neighbors(x, s, a, b, 1.0)]
        [5.0, 5.0]
    """
    return x, x


def extrap_nearest(x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, **_: Any) -> Pair:
    """Write a value in place of the closer sample. A tie goes to the older.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_nearest(x, s, a, b, 1.0)]
        [5.0, 2.0]
    """
    newer = s > dt / 2
    return torch.where(newer, a, x), torch.where(newer, x, b)


def extrap_linear_forward(
    x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, *, adjust: Adjust = None, **_: Any
) -> Pair:
    """Keep `a`, or `adjust(a)`, and move `b` so that the line goes through `x`.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        adjust: A function that changes the older sample first.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_linear_forward(x, s, a, b, 1.0)]
        [8.0, -4.0]
    """
    a = a if adjust is None else adjust(a)
    return a, interp_linear(a, x, dt / s, 1.0)


def extrap_linear_backward(
    x: Tensor, s: Tensor, a: Tensor, b: Tensor, dt: float, *, adjust: Adjust = None, **_: Any
) -> Pair:
    """Keep `b`, or `adjust(b)`, and move `a` so that the line goes through `x`.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        adjust: A function that changes the newer sample first.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> [end.item() for end in extrap_linear_backward(x, s, a, b, 1.0)]
        [6.0, 2.0]
    """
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
    """Write both ends of the decay through `x` that has this time constant.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        time_constant: The time in which a value falls by a factor of e.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> ends = extrap_expdecay(x, s, a, b, 1.0, time_constant=0.5)
        >>> [round(end.item(), 2) for end in ends]
        [8.24, 1.12]
    """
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
    """Write both ends of the decay through `x` that has this rate.

    Args:
        x: The value to write.
        s: The time since the older sample.
        a: The older sample.
        b: The newer sample.
        dt: The time between the two samples.
        rate_constant: The decay per unit of time, 1 over the time constant.
        **_: Other keywords, which are ignored.

    Returns:
        The new older and newer samples.

    Examples:
        >>> x, s, a, b = torch.tensor([5.0, 0.25, 8.0, 2.0])
        >>> ends = extrap_expratedecay(x, s, a, b, 1.0, rate_constant=2.0)
        >>> [round(end.item(), 2) for end in ends]
        [8.24, 1.12]
    """
    return x * torch.exp(s * rate_constant), x * torch.exp((s - dt) * rate_constant)


def _inexact(sample: Tensor, s: Tensor) -> Tensor:
    # Bools have no difference, and that of unsigned ints wraps round.
    return sample if sample.is_floating_point() or sample.is_complex() else sample.to(s.dtype)
