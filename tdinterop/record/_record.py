"""Reading and writing a record, by step and by time."""

from __future__ import annotations

import cmath
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.spec import Spec
from tdinterop._tensordict import TensorDict
from tdinterop._torch_private import base_of
from tdinterop.record._ages import TOLERANCE, Ages
from tdinterop.record._curves import Pair, extrap_nearest, interp_linear, interp_nearest
from tdinterop.record._devices import send
from tdinterop.record._observations import Observation
from tdinterop.record._ring import Ring

_TIME = ("time",)


class RecordTensor(Ring):
    """The recent history of a tensor or container, in a ring of N slots on a module.

    S is an observation's shape, or its batch size. Offset k is the slot k steps behind the
    pointer: 1 is the newest entry and 0 the oldest. Reads are copies. A write with `inplace`
    records no gradient and casts to the storage's dtype; any other may promote it.

    An observation may also be a NumPy array, a number, or a dict of those. A record that starts
    from a dict has as many batch dims as `constraints` need: none by default.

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

    Raises:
        RuntimeError: If `value` does not fit the constraints.
        TypeError: If the owner is no module, or `value` has an entry that is no plain tensor.
        ValueError: If the step time is not above 0, the duration is negative, or the name is no
            identifier or is taken.

    Examples:
        >>> record = RecordTensor(torch.nn.Module(), "x", step_time=1.0, duration=3.0, value=None)
        >>> for step in range(5):
        ...     record.push(torch.tensor([step, -step]))
        >>> record.readrange(3).tolist()
        [[2, 3, 4], [-2, -3, -4]]
    """

    @property
    def latest(self) -> Any:
        """The newest entry. Assigning pushes, and `del` steps the pointer back."""
        return self.peek()

    @latest.setter
    def latest(self, obs: Observation) -> None:
        self.push(obs)

    @latest.deleter
    def latest(self) -> None:
        self.decr()

    def push(self, obs: Observation, inplace: bool = False) -> None:
        """Write at the pointer and advance it. An uninitialised record is allocated first.

        Args:
            obs: One observation, which takes the place of the oldest entry.
            inplace: Whether to record no gradient, and cast to the storage's dtype.

        Raises:
            TypeError: If `obs` is a tensor where the record has a container, or the reverse.
            ValueError: If `obs` has other keys or another shape than the record's entries.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.push(torch.tensor(7.0))
            >>> record.readrange(3).tolist(), record.pointer
            ([0.0, 0.0, 7.0], 1)
        """
        data = self._writable()
        if (
            data is not None
            and type(obs) is Tensor
            and not (obs.requires_grad or base_of(obs) is data)
            and (inplace or obs.dtype is data.dtype)
            and data.shape == (self._slots, *obs.shape)
        ):
            data[self._pointer] = obs
        else:
            obs = self._observed(obs)
            if self.ignored:
                self._allocate_for(obs)
            self.write(obs, 0, inplace)
        self._point(self._pointer + 1)

    def peek(self) -> Any:
        """The newest entry; None while uninitialised. See `pop` for an example."""
        return None if self.ignored else self.read()

    def pop(self) -> Any:
        """Like `peek`, and step the pointer back. The storage stays as it is.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([1.0, 2.0, 3.0]), offset=1)
            >>> record.peek().item(), record.pop().item(), record.peek().item()
            (3.0, 3.0, 2.0)
        """
        obs = self.peek()
        if obs is not None:
            self._point(self._pointer - 1)
        return obs

    def read(self, offset: int = 1) -> Any:
        """The entry at an offset.

        Args:
            offset: The steps behind the pointer: 1 is the newest entry, and 0 the oldest.

        Raises:
            RuntimeError: If the record is uninitialised.
            ValueError: If there are many offsets, which `readrange` takes.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([1.0, 2.0, 3.0]), offset=1)
            >>> record.read().item(), record.read(2).item(), record.read(0).item()
            (3.0, 2.0, 1.0)
        """
        slot = self._slot(offset)
        return self._storage.layout.join([torch.select_copy(t, 0, slot) for t in self._tensors()])

    def write(self, obs: Observation, offset: int = 0, inplace: bool = False) -> None:
        """Replace the entry at an offset. The pointer stays.

        Args:
            obs: One observation.
            offset: The steps behind the pointer: 1 is the newest entry, and 0 the oldest.
            inplace: Whether to record no gradient, and cast to the storage's dtype.

        Raises:
            RuntimeError: If the record is uninitialised.
            TypeError: If `obs` is a tensor where the record has a container, or the reverse.
            ValueError: If `obs` has other keys or another shape than the record's entries.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.write(torch.tensor(7.0), offset=2)
            >>> record.readrange(3).tolist()
            [0.0, 7.0, 0.0]
        """
        tensors, slot, layout = self._tensors(), self._slot(offset), self._storage.layout
        values = layout.split(self._observed(obs), layout.batch(tensors)[1:])
        self._write(tensors, values, lambda t, value: _put(t, slot, value, 0), inplace, slot=slot)

    def readrange(self, length: int, offset: int | Tensor = 1, forward: bool = False) -> Any:
        """Consecutive entries, oldest first, in the shape (*S, length).

        Args:
            length: How many, N at most.
            offset: Where they end: an int, or a tensor of shape S.
            forward: Whether they start there instead.

        Raises:
            RuntimeError: If the record is uninitialised.
            ValueError: If `length` is not from 0 to N, or offsets have fractions or another shape.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([1.0, 2.0, 3.0]), offset=1)
            >>> record.readrange(2).tolist(), record.readrange(2, offset=2).tolist()
            ([2.0, 3.0], [1.0, 2.0])
        """
        tensors, layout = self._tensors(), self._storage.layout
        start, rank = self._range(length, offset, forward), len(layout.batch(tensors)) - 1
        parts = []
        for tensor in tensors:
            if type(start) is not int:
                part = _take(tensor, start, rank)
            elif start + length > self._slots:
                part = torch.cat([tensor[start:], tensor[: start + length - self._slots]])
            elif tensor.requires_grad:  # narrow_copy is quicker, and has no derivative.
                part = tensor[start : start + length].clone()
            else:
                part = tensor.narrow_copy(0, start, length)
            parts.append(part.movedim(0, rank))
        return layout.join(parts, last=_TIME)

    def writerange(
        self,
        obs: Observation,
        offset: int | Tensor = 0,
        forward: bool = False,
        inplace: bool = False,
    ) -> None:
        """Replace the entries that `readrange` would read. The pointer stays.

        Args:
            obs: The entries, oldest first, in the shape (*S, length).
            offset: Where they end: an int, or a tensor of shape S. With a tensor, they are cast to
                the storage's dtype.
            forward: Whether they start there instead.
            inplace: Whether to record no gradient, and cast to the storage's dtype.

        Raises:
            RuntimeError: If the record is uninitialised.
            TypeError: If `obs` is a tensor where the record has a container, or the reverse.
            ValueError: If `obs` has other keys, another shape or more than N entries, or offsets
                have fractions or another shape.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([5.0, 6.0]), offset=1)
            >>> record.readrange(3).tolist()
            [0.0, 5.0, 6.0]
        """
        tensors, layout = self._tensors(), self._storage.layout
        shape = layout.batch(tensors)[1:]
        obs = self._observed(obs, 1)
        length = (getattr(obs, "shape", None) or [1])[-1]
        values = [value.movedim(len(shape), 0) for value in layout.split(obs, (*shape, length))]
        start = self._range(length, offset, forward)

        def write(tensor: Tensor, value: Tensor) -> None:
            value = value.clone(memory_format=torch.contiguous_format)
            if isinstance(start, Tensor):
                _put(tensor, start, value, len(shape))
            else:
                slots = torch.arange(start, start + length, device=value.device)
                tensor[slots % self._slots] = value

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

        Raises:
            RuntimeError: If the record is uninitialised.
            ValueError: If a time is out of range, or the times have another shape.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([1.0, 2.0, 3.0]), offset=1)
            >>> record.select(0.25).item(), record.select(0.25, interp_linear).item()
            (3.0, 2.75)
        """
        tensors, layout = self._tensors(), self._storage.layout
        rank, is_many = 0, False
        if type(time) is not float and isinstance(time := _from_numpy(time), Tensor):
            shape = layout.batch(tensors)[1:]
            rank, is_many = len(shape), time.ndim > len(shape)
            time = _per_row(time, "time", shape, is_many)
        ages = Ages(time, self._dt, self._slots, self._slot(offset), tolerance, tensors[0])
        if interp is None or interp is interp_nearest:
            near = ages.nearest()
            parts = [_take(tensor, near, rank) for tensor in tensors]
        else:
            is_line = interp is interp_linear
            parts, (slots, since, between) = [], ages.around(is_line)
            for tensor, leaf in zip(tensors, layout.leaves, strict=True):
                if between is False or not leaf.is_smooth(tensor):
                    parts.append(_take(tensor, ages.nearest(), rank))
                    continue
                a, b = _take_both(tensor, slots, rank)
                s = _spread(since, a)
                part = interp(a, b, s, self._dt, **(interp_kwargs or {}))
                if part.dtype is s.dtype is not a.dtype and a.is_floating_point():
                    # Ages are worked out in more bits than they came in, which must not show.
                    given = time.dtype if isinstance(time, Tensor) else a.dtype
                    part = part.to(torch.promote_types(a.dtype, given))
                # A line from a sample to itself is exact already, unless the sample is infinite.
                # On a device, looking for that would wait.
                if between is not True and not (is_line and part.is_cpu and _has_no_nan(part)):
                    part = part.where(_spread(between, a).bool(), a)
                parts.append(part)
        if is_many:
            return layout.join([part.movedim(0, rank) for part in parts], last=_TIME)
        return layout.join(parts)

    def insert(
        self,
        obs: Observation,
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

        Raises:
            RuntimeError: If the record is uninitialised.
            TypeError: If `obs` is a tensor where the record has a container, or the reverse.
            ValueError: If a time is out of range, or `obs` or the times do not fit the record.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.insert(torch.tensor(7.0), 0.5, extrap_neighbors, offset=1)
            >>> record.readrange(3).tolist()
            [0.0, 7.0, 7.0]
        """
        tensors, layout = self._tensors(), self._storage.layout
        shape = layout.batch(tensors)[1:]
        values, rank = layout.split(self._observed(obs), shape), len(shape)
        time = _from_numpy(time)
        time = _per_row(time, "time", shape) if isinstance(time, Tensor) else time
        ages = Ages(time, self._dt, self._slots, self._slot(offset), tolerance, tensors[0])
        has_curve = extrap is not None and extrap is not extrap_nearest
        around, since, between = ages.around() if has_curve else ([], 0.0, False)
        slots = [around] * len(tensors)
        for i, (tensor, x, leaf) in enumerate(zip(tensors, values, layout.leaves, strict=True)):
            if extrap is None or between is False or not leaf.is_smooth(tensor):
                slots[i] = ages.nearest()
                continue
            (a, b), x = _take_both(tensor, around, rank), send(x, tensor.device)
            ends = extrap(x, _spread(since, a), a, b, self._dt, **(extrap_kwargs or {}))
            pair = torch.stack([end.expand_as(a) for end in ends])
            if between is not True:
                # Both ends go to one slot here, which must not count twice in the gradient.
                pair = pair.where(_spread(between, a).bool(), torch.stack([x.detach(), x]))
            values[i] = pair
        each = iter(slots)
        self._write(
            tensors, values, lambda t, value: _put(t, next(each), value, rank), inplace, True
        )

    def history(self) -> TensorDict:
        """Every entry, oldest first, with a last batch dim called "time" and an entry "age".

        Containers give their own entries, in the batch size (*S, N). Tensors give one entry,
        "value", of shape (N, *S), in the batch size (N,).

        Raises:
            RuntimeError: If the record is uninitialised.
            ValueError: If it has an entry "age" or a dim "time" of its own.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.writerange(torch.tensor([1.0, 2.0, 3.0]), offset=1)
            >>> past = record.history()
            >>> past["value"].tolist(), past["age"].tolist()
            ([1.0, 2.0, 3.0], [2.0, 1.0, 0.0])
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
        age = torch.arange(self._slots - 1, -1, -1, dtype=torch.float64, device="cpu") * self._dt
        tensors = self._tensors()
        if not any(tensor.is_cpu or tensor.dtype is torch.float64 for tensor in tensors):
            age = age.float()  # Not every device has float64.
        age = send(age, tensors[0].device).expand(out.batch_size)
        return out.set("age", age, spec=Spec(role="coordinate"))

    def _slot(self, offset: int) -> int:
        if type(offset) is not int and len(getattr(offset, "shape", ())):
            raise ValueError("expected one offset, got many. readrange() takes one for each row.")
        return (self._pointer - operator.index(offset)) % self._slots

    def _range(self, length: int, offset: Any, forward: bool) -> Any:
        """The first slot of a range; for a tensor of offsets, all its slots, as (length, *S)."""
        if not 0 <= operator.index(length) <= self._slots:
            raise ValueError(f"expected a range of 0 to {self._slots} entries, got {length}.")
        behind = 0 if forward else length - 1
        if type(offset) is int or not isinstance(offset := _from_numpy(offset), Tensor):
            return (self._slot(offset) - behind) % self._slots
        offset = _per_row(offset, "offset", self._size()[1:])
        if offset.is_floating_point() and offset.frac().any():
            raise ValueError("expected whole offsets, got fractions. select() reads between steps.")
        start = ((self._pointer - behind - offset.long()) % self._slots).int()
        slots = start + torch.arange(length, device=start.device).int().view(
            length, *[1] * start.ndim
        )
        slots.sub_((slots - (self._slots - 1)).clamp_(0, 1), alpha=self._slots)
        return send(slots, self._tensors()[0].device)


def _from_numpy(given: Any) -> Any:
    return torch.tensor(given) if isinstance(given, np.ndarray) and given.ndim else given


def _per_row(given: Tensor, what: str, shape: Size, is_many: bool = False) -> Tensor:
    """A tensor of shape S, or one of shape (*S, D) as (D, *S)."""
    if (given.shape[:-1] if is_many else given.shape) != shape:
        raise ValueError(
            f"expected the {what} as a number or in the shape {list(shape)}, got "
            f"{list(given.shape)}. Use expand() to give every row its own."
        )
    return given.movedim(-1, 0).contiguous() if is_many else given


def _has_no_nan(tensor: Tensor) -> bool:
    return not cmath.isnan(tensor.sum().item())


def _take(tensor: Tensor, slots: int | Tensor, rank: int) -> Tensor:
    """A copy of one slot, or of the slots (..., *S), where S has `rank` dims."""
    if isinstance(slots, int):
        return torch.select_copy(tensor, 0, slots)
    # Unlike gather, this copies whole rows, and lets the storage be written before the backward.
    shape, own = tensor.shape[1 : rank + 1], tensor.shape[rank + 1 :]
    rows = shape.numel()
    if rows * tensor.shape[0] >= 2**31:
        slots = slots.long()
    index = torch.arange(rows, device=slots.device, dtype=slots.dtype).view(shape)
    index = index.add(slots, alpha=rows).flatten()
    return tensor.flatten(0, rank).index_select(0, index).view(slots.shape + own)


def _take_both(tensor: Tensor, slots: Any, rank: int) -> Sequence[Tensor]:
    """The older and the newer samples. One look-up has one gradient of the storage's size."""
    if isinstance(slots, list):
        return [_take(tensor, slot, rank) for slot in slots]
    return _take(tensor, slots, rank).unbind()


def _put(tensor: Tensor, slots: int | list[int] | Tensor, value: Tensor, rank: int) -> None:
    """The reverse of `_take` and `_take_both`."""
    if isinstance(slots, int):
        tensor[slots] = value
    elif isinstance(slots, list):
        tensor[slots[0]], tensor[slots[1]] = value.unbind()
    else:
        if slots.ndim == rank:
            slots, value = slots[None], value[None]
        tensor.scatter_(0, _spread(slots.long(), tensor).expand(value.shape), value)


def _spread(per_row: float | Tensor, like: Tensor) -> Tensor:
    """A number, or one for each row, as a tensor that broadcasts over the rows' own dims."""
    if not isinstance(per_row, Tensor):
        dtype = torch.float64 if like.dtype in (torch.float64, torch.complex128) else torch.float32
        return torch.scalar_tensor(per_row, dtype=dtype, device=like.device)
    missing = like.ndim - per_row.ndim
    return per_row.reshape(*per_row.shape, *[1] * missing) if missing else per_row
