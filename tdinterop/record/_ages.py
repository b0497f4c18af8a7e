"""From an age to the samples on each side of it."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 1e-6


class Ages:
    """A number or tensor of ages, checked and measured in steps back from the slot `zero`."""

    def __init__(self, time: Any, dt: float, slots: int, zero: int, tolerance: float) -> None:
        if not tolerance >= 0:
            raise ValueError(f"expected a tolerance of 0 or more, got {tolerance}.")
        self.dt, self.slots, self.zero = dt, slots, zero % slots
        # The default must not swallow the space between the samples of a fast clock.
        self.slack = tolerance / dt if tolerance > TOLERANCE else min(tolerance / dt, 0.01)
        self.steps: Any
        if isinstance(time, Tensor):
            given = time.dtype if time.is_floating_point() else torch.get_default_dtype()
            dtype = torch.promote_types(given, torch.float32)
            # The relative error of a time on the grid: its own rounding, and that of the division.
            self.error = torch.finfo(given).eps / 2 + 2 * torch.finfo(dtype).eps
            self.steps = time.to(dtype) / dt
            low, high = map(float, self.steps.detach().aminmax()) if time.numel() else (0, 0)
        else:
            self.error = 4 * sys.float_info.epsilon
            self.steps = low = high = float(time) / dt
        last = slots - 1
        if not (low >= -self.slack and high <= last + self.slack + self.error * last):
            raise ValueError(
                f"expected times from 0 to {last * dt:g}, got {(high if low >= 0 else low) * dt:g}"
                ". Clamp them, or raise the duration."
            )
        if low < 0 or high > last:
            is_tensor = isinstance(time, Tensor)
            self.steps = self.steps.clamp(0, last) if is_tensor else 0.0 if low < 0 else last

    def nearest(self) -> Any:
        """The slot of the closer sample. A tie, even one blurred by rounding, goes to the older."""
        if not isinstance(self.steps, Tensor):
            return self._slot(int(self.steps * (1 + self.error) + 0.5))
        blur = 1 + min(2 * torch.finfo(self.steps.dtype).eps, 0.1 / self.slots)
        return self._slot((self.steps.detach() * blur).add_(0.5).long())

    def around(self) -> tuple[Any, Any, Any, Any]:
        """The older and the newer slot, the time since the older, and whether it is a sample's.

        On a sample the slots are equal, and the time is half a step, where any curve is finite.
        """
        steps = self.steps
        if not isinstance(steps, Tensor):
            near = round(steps)
            if abs(steps - near) <= self.slack + self.error * near:
                return self._slot(near), self._slot(near), self.dt / 2, True
            older = math.ceil(steps)
            return self._slot(older), self._slot(older - 1), (older - steps) * self.dt, False
        plain = steps.detach()
        near = plain.round()
        exact = (plain - near).abs_().sub_(near, alpha=self.error) <= self.slack
        if not exact.any():  # The usual case for learnt delays, in which nothing is selected.
            older = plain.ceil()
            back = older.long()
            return self._slot(back), self._slot(back - 1), (older - steps) * self.dt, False
        snapped = torch.where(exact, near, plain)
        older = snapped.ceil()
        since = (older - steps).masked_fill_(exact, 0.5) * self.dt
        return self._slot(older.long()), self._slot(snapped.long()), since, exact

    def _slot(self, back: Any) -> Any:
        if not isinstance(back, Tensor):
            return (self.zero - back) % self.slots
        # A look-up costs a fraction of an integer remainder.
        table = torch.arange(self.zero + self.slots, self.zero, -1, device=back.device)
        return (table % self.slots).index_select(0, back.reshape(-1)).view(back.shape)
