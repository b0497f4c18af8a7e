"""Reading and writing a record, by step and by time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.spec import Spec
from tdinterop._tensordict import TensorDict
from tdinterop.record._ages import TOLERANCE, Ages
from tdinterop.record._curves import Pair, extrap_nearest, interp_nearest
from tdinterop.record._layout import Value
from tdinterop.record._ring import Ring


class RecordTensor(Ring):
    """The recent history of a tensor or container, in a ring of N slots on a module.

    S is an observation's shape, or its batch size. Offset k is the slot k steps behind the
    pointer: 1 is the newest entry and 0 the oldest. Reads are copies. A write with `inplace`
    records no gradient and casts to the storage's dtype; any other may promote it.

    Args:
        owner: The module, which keeps the storage as buffers, or as a parameter if `value` is one.
        name: What the names of the attributes on the owner are made from.
        step_time: The time between two entries.
        duration: The time to cover.
        value: One observation, which is copied to every slot. With None, the first push allocates.
        constraints: The size that a dim of S must have, for some dims.
        persist_data: Whether the storage and pointer are in the owner's state dict.
        persist_constraints: Whether the constraints are.
        persist_temporal: Whether `dt`, `duration` and `inclusive` are.
        strict: Whether each constraint needs a dim of its own.
        live: Whether storage that does not fit is an error. If not, `valid` turns false.
        inclusive: Whether to add a slot, for the entry whose age is the whole duration.
    """

    @property
    def latest(self) -> Any:
        """The newest entry. Assigning pushes, and `del` steps the pointer back."""
        return self.peek()

    @latest.setter
    def latest(self, obs: Value) -> None:
        self.push(obs)

    @latest.deleter
    def latest(self) -> None:
        self.decr()

    def push(self, obs: Value, inplace: bool = False) -> None:
        """Write at the pointer and advance it. An uninitialised record is allocated first."""
        data = self._storage.buffers.get(self._storage.stem)
        if (
            type(data) is Tensor is type(obs)
            and not (data.requires_grad or obs.requires_grad)
            and (inplace or obs.dtype is data.dtype)
            and data.shape == (self._slots, *obs.shape)
        ):
            data[self._pointer] = obs
        else:
            if self.ignored:
                self._allocate_for(obs)
            self.write(obs, 0, inplace)
        self._point(self._pointer + 1)

    def peek(self) -> Any:
        """The newest entry; None while uninitialised."""
        return None if self.ignored else self.read()

    def pop(self) -> Any:
        """Like `peek`, and step the pointer back. The storage stays as it is."""
        obs = self.peek()
        if obs is not None:
            self._point(self._pointer - 1)
        return obs

    def read(self, offset: int = 1) -> Any:
        """The entry at an offset."""
        slot = self._slot(offset)
        return self._storage.layout.join([_take(tensor, slot) for tensor in self._tensors()])

    def write(self, obs: Value, offset: int = 0, inplace: bool = False) -> None:
        """Replace the entry at an offset. The pointer stays."""
        tensors, slot, layout = self._tensors(), self._slot(offset), self._storage.layout
        values = layout.split(obs, layout.batch(tensors)[1:])
        self._write(tensors, values, lambda tensor, value: _put(tensor, slot, value), inplace)

    def readrange(self, length: int, offset: int | Tensor = 1, forward: bool = False) -> Any:
        """Consecutive entries, oldest first, in the shape (*S, length).

        Args:
            length: How many, N at most.
            offset: Where they end: an int, or a tensor of shape S.
            forward: Whether they start there instead.
        """
        tensors, layout = self._tensors(), self._storage.layout
        shape = layout.batch(tensors)[1:]
        start = self._range(length, offset, forward, shape, tensors[0])
        if isinstance(start, Tensor):
            parts = [_take(tensor, start) for tensor in tensors]
        elif start + length <= self._slots:
            parts = [tensor[start : start + length].clone() for tensor in tensors]
        else:
            parts = [torch.cat([t[start:], t[: start + length - self._slots]]) for t in tensors]
        return layout.join([part.movedim(0, len(shape)) for part in parts], last=["time"])

    def writerange(
        self, obs: Value, offset: int | Tensor = 0, forward: bool = False, inplace: bool = False
    ) -> None:
        """Replace the entries that `readrange` would read, from the shape (*S, length).

        With a tensor as the offset, they are cast to the storage's dtype.
        """
        tensors, layout = self._tensors(), self._storage.layout
        shape = layout.batch(tensors)[1:]
        length = (getattr(obs, "shape", None) or [1])[-1]
        values = [value.movedim(len(shape), 0) for value in layout.split(obs, (*shape, length))]
        start = self._range(length, offset, forward, shape, tensors[0])

        def write(tensor: Tensor, value: Tensor) -> None:
            slots = start
            if not isinstance(slots, Tensor):
                slots = torch.arange(start, start + length, device=tensor.device) % self._slots
            # The value may be a view of the very slots, so it is copied first.
            _put(tensor, slots, value.clone(memory_format=torch.contiguous_format))

        self._write(tensors, values, write, inplace, cast=isinstance(start, Tensor))

    def select(
        self,
        time: float | Tensor,
        interp: Callable[..., Tensor] | None = None,
        *,
        tolerance: float = TOLERANCE,
        offset: int = 1,
        interp_kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """The values at some ages, differentiable in the entries and in the times.

        Args:
            time: An age from 0 to `dt * (N - 1)`: a number, or a tensor of shape S or (*S, D),
                which is then the result's shape.
            interp: `f(a, b, s, dt, **interp_kwargs)`; by default `interp_nearest`. A container's
                ints, bools and codes always take the nearest sample.
            tolerance: A time that is this close to a sample gives the sample itself.
            offset: The entry whose age is 0. By default the newest, unlike `insert`.
            interp_kwargs: Keywords for `interp`.
        """
        tensors, layout = self._tensors(), self._storage.layout
        rank, is_many = len(layout.batch(tensors)) - 1, False
        if isinstance(time, Tensor):
            is_many = time.ndim == rank + 1
            time = self._per_row(time, "time", tensors, is_many)
        ages = Ages(time, self._dt, self._slots, self._slot(offset), tolerance)
        smooth = self._smooth(tensors, interp not in (None, interp_nearest))
        near = None if all(smooth) else ages.nearest()
        older, newer, since, exact = ages.around() if any(smooth) else (None,) * 4
        parts = []
        for tensor, is_smooth in zip(tensors, smooth, strict=True):
            part = _take(tensor, older if is_smooth else near)
            if is_smooth and interp is not None and exact is not True:
                a, b = part, _take(tensor, newer)
                part = interp(a, b, _spread(since, a), self._dt, **(interp_kwargs or {}))
                part = part if exact is False else torch.where(_spread(exact, a), a, part)
            if isinstance(time, Tensor):
                part = part.movedim(0, rank) if is_many else part[0]
            parts.append(part)
        return layout.join(parts, last=["time"] * is_many)

    def insert(
        self,
        obs: Value,
        time: float | Tensor,
        extrap: Callable[..., Pair] | None = None,
        *,
        tolerance: float = TOLERANCE,
        offset: int = 0,
        inplace: bool = False,
        extrap_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Write an observation at some age, into the two slots around it, in the storage's dtype.

        Args:
            obs: One observation.
            time: An age from 0 to `dt * (N - 1)`: a number, or a tensor of shape S.
            extrap: `g(x, s, a, b, dt, **extrap_kwargs)`, which returns the new `(a, b)`; by default
                `extrap_nearest`. A container's ints, bools and codes always go to the nearest slot.
            tolerance: A time that is this close to a sample replaces that sample alone.
            offset: The entry whose age is 0. By default the slot written next, unlike `select`.
            inplace: Whether to record no gradient.
            extrap_kwargs: Keywords for `extrap`.
        """
        tensors, layout = self._tensors(), self._storage.layout
        values = layout.split(obs, layout.batch(tensors)[1:])
        if isinstance(time, Tensor):
            time, values = self._per_row(time, "time", tensors), [value[None] for value in values]
        ages = Ages(time, self._dt, self._slots, self._slot(offset), tolerance)
        smooth = self._smooth(tensors, extrap not in (None, extrap_nearest))
        near = None if all(smooth) else ages.nearest()
        older, newer, since, exact = ages.around() if any(smooth) else (None,) * 4
        slots, rows = [], []
        for tensor, x, is_smooth in zip(tensors, values, smooth, strict=True):
            if not is_smooth or extrap is None or exact is True:
                slots.append([older if is_smooth else near])
                rows.append(x)
                continue
            a, b = _take(tensor, older), _take(tensor, newer)
            ends = extrap(x, _spread(since, a), a, b, self._dt, **(extrap_kwargs or {}))
            ends = [e if exact is False else torch.where(_spread(exact, a), x, e) for e in ends]  # type: ignore[assignment]
            slots.append([older, newer])
            rows.append(torch.stack([end.to(a.dtype).expand_as(a) for end in ends]))
        each = iter(slots)

        def write(tensor: Tensor, value: Tensor) -> None:
            own = next(each)
            for index, slot in enumerate(own):
                _put(tensor, slot, value if len(own) == 1 else value[index])

        self._write(tensors, rows, write, inplace, cast=True)

    def history(self) -> TensorDict:
        """Every entry, oldest first, with a last batch dim called "time" and an entry "age".

        Containers give their own entries, in the batch size (*S, N). Tensors give one entry,
        "value", of shape (N, *S), in the batch size (N,).
        """
        entries = self.readrange(self._slots)
        if isinstance(entries, Tensor):
            out = TensorDict(value=entries.movedim(-1, 0), batch_size=[self._slots], names=["time"])
        else:
            out = TensorCollection.to_tensordict(entries)
        if "age" in out or out.names[-1] != "time":
            raise ValueError(
                f"{self._name} has an entry called 'age' or a dim called 'time', which history() "
                "needs for itself. Rename it, or use readrange(recordsz)."
            )
        age = torch.arange(self._slots - 1, -1, -1, dtype=torch.float64) * self._dt
        age = age.to(self._tensors()[0].device).expand(out.batch_size)
        return out.set("age", age, spec=Spec(role="coordinate"))

    def _slot(self, offset: int) -> int:
        if type(offset) is not int and getattr(offset, "ndim", 0):
            raise ValueError("expected one offset, got many. readrange() takes one for each row.")
        return (self._pointer - operator.index(offset)) % self._slots

    def _range(self, length: int, offset: Any, forward: bool, shape: Size, like: Tensor) -> Any:
        """The first slot of a range; for a tensor of offsets, all its slots, as (length, *S)."""
        if not 0 <= operator.index(length) <= self._slots:
            raise ValueError(f"expected a range of 0 to {self._slots} entries, got {length}.")
        behind = 0 if forward else length - 1
        if not isinstance(offset, Tensor):
            return (self._slot(offset) - behind) % self._slots
        offset = self._per_row(offset, "offset", self._tensors())
        if offset.is_floating_point() and offset.frac().any():
            raise ValueError("expected whole offsets, got fractions. select() reads between steps.")
        start = (self._pointer - behind - offset.long()) % self._slots
        slots = start + torch.arange(length, device=like.device).view(length, *[1] * len(shape))
        return slots.add_(slots >= self._slots, alpha=-self._slots)

    def _per_row(self, given: Tensor, what: str, data: list[Tensor], many: bool = False) -> Tensor:
        """A tensor of shape S as (1, *S), or one of shape (*S, D) as (D, *S)."""
        shape = self._storage.layout.batch(data)[1:]
        if given.shape[: given.ndim - many] != shape:
            raise ValueError(
                f"expected the {what} as a number or in the shape {list(shape)}, got "
                f"{list(given.shape)}. Use expand() to give every row its own."
            )
        return (given.movedim(-1, 0) if many else given[None]).to(data[0].device)

    def _smooth(self, tensors: list[Tensor], has_curve: bool) -> list[bool]:
        leaves = self._storage.layout.leaves
        return [has_curve and leaf.is_smooth(t) for leaf, t in zip(leaves, tensors, strict=True)]


def _take(tensor: Tensor, slots: int | Tensor) -> Tensor:
    """A copy of one slot, or of the slots (D, *S)."""
    if isinstance(slots, int):
        return torch.select_copy(tensor, 0, slots)
    if tensor.requires_grad and tensor.grad_fn is None and torch.is_grad_enabled():
        tensor = tensor.clone()  # gather's backward refuses a tensor that was written since.
    return tensor.gather(0, _index(slots, tensor))


def _put(tensor: Tensor, slots: int | Tensor, value: Tensor) -> None:
    if isinstance(slots, int) or slots.ndim == 1:
        tensor[slots] = value
    else:
        tensor.scatter_(0, _index(slots, tensor), value)


def _index(slots: Tensor, tensor: Tensor) -> Tensor:
    if slots.ndim == tensor.ndim:
        return slots
    return _spread(slots, tensor).expand(len(slots), *tensor.shape[1:])


def _spread(per_row: float | Tensor, like: Tensor) -> Tensor:
    """A number, or one for each row, as a tensor that broadcasts over the rows' own dims."""
    if not isinstance(per_row, Tensor):
        dtype = torch.float64 if like.dtype in (torch.float64, torch.complex128) else torch.float32
        return torch.scalar_tensor(per_row, dtype=dtype, device=like.device)
    missing = like.ndim - per_row.ndim
    return per_row.reshape(*per_row.shape, *[1] * missing) if missing else per_row
