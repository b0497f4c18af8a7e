"""From ages to the slots on each side of them.

A slot is an int for one age. For ages of shape (D, *S), slots are a tensor of that shape.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 1e-6
_ERROR = 4 * sys.float_info.epsilon


class Ages:
    """A number or tensor of ages, checked and measured in steps back from the slot `zero`.

    Tensors are worked on as floats, since on a CPU masks and integer remainders cost far more.
    """

    __slots__ = ("dt", "error", "slack", "slots", "steps", "zero")
    steps: Any

    def __init__(self, time: Any, dt: float, slots: int, zero: int, tolerance: float) -> None:
        if not tolerance >= 0:
            raise ValueError(f"expected a tolerance of 0 or more, got {tolerance}.")
        self.dt, self.slots, self.zero = dt, slots, zero
        # The default must not swallow the space between the samples of a fast clock.
        self.slack = slack = 0.01 if 0.01 * dt < tolerance <= TOLERANCE else tolerance / dt
        if type(time) is not float and isinstance(time, Tensor):
            given = time.dtype if time.is_floating_point() else torch.get_default_dtype()
            is_wide = given is torch.float64 or slots > 2**16
            dtype = torch.float64 if is_wide else torch.float32
            # The relative error of a time on the grid: its own rounding, and that of the division.
            self.error = torch.finfo(given).eps / 2 + 3 * torch.finfo(dtype).eps
            self.steps = (time if time.dtype is dtype else time.to(dtype)) / dt
            low, high = map(float, self.steps.detach().aminmax()) if time.numel() else (0, 0)
        else:
            self.error = _ERROR
            self.steps = low = high = float(time) / dt
        last = slots - 1
        if 0 <= low <= high <= last:
            return
        if not (low >= -slack and high <= last + slack + self.error * last):
            raise ValueError(
                f"expected times from 0 to {last * dt:g}, got {(high if low >= 0 else low) * dt:g}"
                ". Clamp them, or raise the duration."
            )
        is_tensor = isinstance(time, Tensor)
        self.steps = self.steps.clamp(0, last) if is_tensor else float(0 if low < 0 else last)

    def nearest(self) -> Any:
        """The slot of the closer sample. A tie, even one blurred by rounding, goes to the older."""
        steps = self.steps
        if type(steps) is float:
            return (self.zero - int(steps * (1 + _ERROR) + 0.5)) % self.slots
        blur = 1 + 2 * torch.finfo(steps.dtype).eps
        return self._slots((steps.detach() * blur).add_(0.5).floor_())

    def around(self) -> tuple[Any, Any, Any]:
        """The older and the newer slot, the time since the older, and where it is between two.

        The slots are a list of two, or one tensor (2 D, *S). On a sample they are equal, and the
        time is half a step, where any curve is finite.
        """
        steps = self.steps
        if type(steps) is float:
            near, older = round(steps), math.ceil(steps)
            if abs(steps - near) <= self.slack + _ERROR * near:
                return [(self.zero - near) % self.slots] * 2, self.dt / 2, False
            slots = [(self.zero - back) % self.slots for back in (older, older - 1)]
            return slots, (older - steps) * self.dt, True
        plain = steps.detach()
        reach = torch.add(plain.new_full((), self.slack), plain, alpha=self.error)
        if self.slack + self.error * self.slots > 0.499:
            reach.clamp_(max=0.499)
        older, newer = (plain - reach).ceil_(), reach.add_(plain).floor_()
        since, apart = older - steps, older - newer
        between: Any = True
        if apart.numel() and not apart.min():
            since, between = plain.new_full((), 0.5).lerp(since, apart), apart.bool()
        return self._slots(torch.cat([older, newer])), since * self.dt, between

    def _slots(self, back: Tensor) -> Tensor:
        slots = back.neg_().add_(self.zero)
        return slots.sub_(slots.clamp(-1, 0), alpha=self.slots).int()
