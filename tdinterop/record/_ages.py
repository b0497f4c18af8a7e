"""From ages to the slots on each side of them.

A slot is an int for one age. For a tensor of ages, slots are an int32 tensor of that shape.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from tdinterop.record._devices import send

TOLERANCE = 1e-6
_ERROR = 4 * sys.float_info.epsilon


class Ages:
    """A number or tensor of ages, checked and measured in steps back from the slot `zero`.

    Tensors are worked on as floats, since on a CPU masks and integer remainders cost far more.
    Times on the CPU are worked on there, so that checking them does not wait for the device.
    """

    __slots__ = ("device", "dt", "error", "is_double", "slack", "slots", "steps", "zero")
    steps: Any

    def __init__(
        self, time: Any, dt: float, slots: int, zero: int, tolerance: float, storage: Tensor
    ) -> None:
        if not tolerance >= 0:
            raise ValueError(f"expected a tolerance of 0 or more, got {tolerance}.")
        self.dt, self.slots, self.zero = dt, slots, zero
        # The default must not swallow the space between the samples of a fast clock.
        self.slack = slack = 0.01 if 0.01 * dt < tolerance <= TOLERANCE else tolerance / dt
        if type(time) is not float and isinstance(time, Tensor):
            given = time.dtype if time.is_floating_point() else torch.get_default_dtype()
            self.device, self.is_double = storage.device, given is torch.float64
            dtype = torch.float64 if self.is_double or slots > 2**16 else torch.float32
            if dtype is torch.float64 and not self.is_double:
                time = time.cpu()  # Not every device has float64.
            elif not time.is_cpu:
                time = send(time, self.device)
            # The relative error of a time on the grid: its own rounding, and that of the division.
            self.error = torch.finfo(given).eps / 2 + 3 * torch.finfo(dtype).eps
            self.steps = (time if time.dtype is dtype else time.to(dtype)) / dt
            low, high = _bounds(_plain(self.steps))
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
        back = torch.add(steps.new_full((), 0.5), _plain(steps), alpha=blur).floor_()
        return self._wrap(steps.new_full((), self.zero) - back)

    def around(self, is_line: bool = False) -> tuple[Any, Any, Any]:
        """The older and the newer slot, the time since the older, and where it is between two.

        The slots are a list of two, or a tensor with a first dim of 2. On a sample they are equal,
        and the time is half a step, where any curve is finite; a line is so everywhere. The last
        is a bool, or a tensor of 0s and 1s.
        """
        steps = self.steps
        if type(steps) is float:
            near, back = round(steps), math.ceil(steps)
            if abs(steps - near) <= self.slack + _ERROR * near:
                return [(self.zero - near) % self.slots] * 2, self.dt / 2, False
            slots = [(self.zero - back + newer) % self.slots for newer in (0, 1)]
            return slots, (back - steps) * self.dt, True
        plain, widest = _plain(steps), self.slack + self.error * self.slots
        low, high = _bounds(plain.frac()) if plain.is_cpu else (0, 0)  # Not worth a wait.
        if widest < low and high < 1 - widest:  # Learnt delays are seldom near a sample.
            older = plain.ceil()
            zeros = torch.arange(self.zero, self.zero + 2, dtype=plain.dtype, device=plain.device)
            both = zeros.view(2, *[1] * plain.ndim) - older
            return self._wrap(both), self._sent((older - steps).mul_(self.dt)), True
        reach = torch.add(plain.new_full((), self.slack), plain, alpha=self.error)
        reach = reach if widest < 0.499 else reach.clamp_(max=0.499)
        older, newer = (plain - reach).ceil_(), reach.add_(plain).floor_()
        both = torch.stack([older, newer])
        torch.sub(plain.new_full((), self.zero), both, out=both)
        since, apart = older - steps, older.sub_(newer)
        since = since if is_line else plain.new_full((), 0.5).lerp(since, apart)
        return self._wrap(both), self._sent(since.mul_(self.dt)), self._sent(apart)

    def _wrap(self, slots: Tensor) -> Tensor:
        return send(slots.sub_(slots.clamp(-1, 0), alpha=self.slots).int(), self.device)

    def _sent(self, floats: Tensor) -> Tensor:
        if floats.device == self.device:
            return floats
        return send(floats if self.is_double else floats.float(), self.device)


def _bounds(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest value, for one wait on a device."""
    if not tensor.numel():
        return 0, 0
    ends = tensor.aminmax()
    low, high = map(Tensor.item, ends if tensor.is_cpu else torch.stack(ends).cpu())
    return low, high


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
