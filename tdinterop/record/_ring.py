"""The slots of a record and its pointer: allocating, resizing, rotating and clearing."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Size, Tensor, nn

from tdinterop._torch_private import base_of, is_broadcast, is_readable
from tdinterop.record._devices import refuse_replay, send
from tdinterop.record._layout import Layout, layout_of
from tdinterop.record._observations import Observation
from tdinterop.record._shaped import ShapedTensor
from tdinterop.record._storage import is_ignored, kept_options


class Ring(ShapedTensor):
    """The part of RecordTensor that does not depend on how an entry is found."""

    class LinkedAttributes(NamedTuple):  # type: ignore[override,unused-ignore]
        """The names of the attributes on the owner."""

        data: str
        constraints: str
        dt: str
        duration: str
        inclusive: str
        pointer: str

    _LEAD: ClassVar[int] = 1
    _first_fill: complex = 0  # From a `reset` that came before there was any storage.

    def __init__(
        self,
        owner: nn.Module,
        name: str,
        step_time: float,
        duration: float,
        value: Observation | None,
        constraints: Mapping[int, int] | None = None,
        persist_data: bool = True,
        persist_constraints: bool = False,
        persist_temporal: bool = False,
        strict: bool = True,
        live: bool = False,
        inclusive: bool = False,
    ) -> None:
        self._slots = self._slots_for(step_time, duration, inclusive)
        super().__init__(
            owner, name, value, constraints, persist_data, persist_constraints, strict, live
        )
        self._persist["temporal"] = persist_temporal
        self._pointer_name = f"_{name}_pointer"
        self._set_timing(step_time, duration, inclusive)
        self._point(0)

    @property
    def dt(self) -> float:
        """The time between two entries. Assigning it resizes, and does not resample."""
        return self._dt

    @dt.setter
    def dt(self, value: float) -> None:
        self._retime(value, self._duration, self._inclusive)

    @property
    def duration(self) -> float:
        """The time covered. Assigning it keeps the newest entries, with zeros at the old end."""
        return self._duration

    @duration.setter
    def duration(self, value: float) -> None:
        self._retime(self._dt, value, self._inclusive)

    @property
    def inclusive(self) -> bool:
        """Whether there is one more slot, for the entry whose age is the whole duration."""
        return self._inclusive

    @inclusive.setter
    def inclusive(self, value: bool) -> None:
        self._retime(self._dt, self._duration, value)

    @property
    def recordsz(self) -> int:
        """The number of slots: `max(ceil(duration / dt) + inclusive, 1)`."""
        return self._slots

    @property
    def pointer(self) -> int:
        """The slot that is written next."""
        return self._pointer

    @property
    def shape(self) -> Size | None:
        """One observation's shape, or its batch size; None while uninitialised."""
        return None if self.ignored else self._size()[1:]

    def incr(self, pos: int = 1) -> int:
        """Move the pointer forward, and return it.

        Args:
            pos: By how many slots. The pointer wraps round.

        Raises:
            RuntimeError: If the record is uninitialised.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.incr(2), record.incr(2), record.decr()
            (2, 1, 0)
        """
        self._tensors()
        return self._point(self._pointer + operator.index(pos))

    def decr(self, pos: int = 1) -> int:
        """Move the pointer back, and return it. See `incr` for an example.

        Args:
            pos: By how many slots. The pointer wraps round.

        Raises:
            RuntimeError: If the record is uninitialised.
        """
        return self.incr(-pos)

    def align(self, index: int = 0) -> None:
        """Rotate the storage so that the oldest entry and the pointer are at `index`.

        Args:
            index: A slot. A negative one counts from the end.

        Raises:
            ValueError: If there is no such slot.
            RuntimeError: If the record is uninitialised.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.tensor(0.0))
            >>> record.push(7.0)
            >>> record.align()
            >>> record.value.tolist(), record.pointer
            ([0.0, 0.0, 7.0], 0)
        """
        tensors = self._tensors()
        if not -self._slots <= operator.index(index) < self._slots:
            raise ValueError(f"expected an index among {self._slots} slots, got {index}.")
        shift = (index - self._pointer) % self._slots
        if shift:
            self._storage.replace([tensor.roll(shift, 0) for tensor in tensors])
        self._point(index)

    def reset(self, fill: Observation | None = 0, where: Tensor | np.ndarray | None = None) -> None:
        """Fill every slot, drop the graph and set the pointer to 0.

        Args:
            fill: A number, for which category codes and times get their null, or one
                observation. None keeps the entries, and only aligns them.
            where: A bool mask over the first dims of an observation. Only those rows are
                filled; the other rows, their graph and the pointer stay.

        Raises:
            ValueError: If `where` is no such mask or comes with no `fill`, or an observation has
                other keys or another shape.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.ones(2))
            >>> record.reset(where=torch.tensor([False, True]))
            >>> record.readrange(3).tolist()
            [[1.0, 1.0, 1.0], [0.0, 0.0, 0.0]]
        """
        if fill is None and where is not None:
            raise ValueError("where= needs something to fill with. Give a number or observation.")
        data = self._writable()
        if data is not None and where is None and isinstance(fill, (int, float)) and fill == 0:
            data.zero_()
            self._point(0)
            return
        has_keys = isinstance(fill, Mapping) or hasattr(fill, "batch_size")
        is_observation = has_keys or len(getattr(fill, "shape", ()))
        if self.ignored and is_observation:
            self._allocate_for(self._observed(fill))
        elif self.ignored:
            if fill is not None and where is None:
                self._first_fill = fill.item() if hasattr(fill, "item") else fill  # type: ignore[assignment]
            return
        if fill is None:
            self.align()
            return
        tensors, layout = self._tensors(), self._storage.layout
        shape = layout.batch(tensors)[1:]
        if is_observation:
            values = layout.split(self._observed(fill), shape)
        else:
            blanks = [leaf.blank(fill) for leaf in layout.leaves]  # type: ignore[arg-type]
            pairs = list(zip(blanks, tensors, strict=True))
            values = [torch.as_tensor(blank, dtype=tensor.dtype) for blank, tensor in pairs]
            for blank, tensor in pairs:
                self._warn_of_cast(torch.as_tensor(blank), tensor.dtype)
        if where is None:
            if any(tensor.grad_fn for tensor in tensors):
                self._storage.replace([torch.empty_like(tensor) for tensor in tensors])
            inplace = not any(value.requires_grad for value in values)
            self._write(self._storage.tensors(), values, Tensor.copy_, inplace, cast=True)
            self._point(0)
            return
        where = torch.as_tensor(where)
        if where.dtype != torch.bool or where.shape != shape[: where.ndim]:
            raise ValueError(
                f"expected a bool mask over the first dims of {list(shape)}, got {where.dtype} "
                f"of shape {list(where.shape)}. A record of dicts gets its dims from constraints=."
            )
        where = send(where, tensors[0].device)

        def fill_rows(tensor: Tensor, value: Tensor) -> None:
            rows = send(where, tensor.device)
            if tensor.is_cpu:
                tensor[:, rows] = value[rows] if value.ndim else value
            else:  # Indexing would wait for the device to count the rows.
                rows = rows.view(rows.shape + (1,) * (tensor.ndim - 1 - rows.ndim))
                tensor.copy_(value.where(rows, tensor))

        self._write(tensors, values, fill_rows, cast=True)

    def initialize(
        self,
        shape: Sequence[int],
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        fill: complex = 0,
    ) -> Any:
        """Allocate storage for observations of `shape`, and return it.

        `requires_grad` stays as it is, and a record of containers keeps its entries.

        Args:
            shape: That of one observation; for containers, their batch size.
            device: Where the storage goes. By default it stays.
            dtype: The storage's; for containers, that of their floats. By default it stays.
            fill: The value of every slot. Category codes and times get their null.

        Raises:
            ValueError: If the record is `live` and the shape does not fit its constraints.

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, None)
            >>> record.initialize([2], fill=5).tolist()
            [[5.0, 5.0], [5.0, 5.0], [5.0, 5.0]]
        """
        storage = self._storage
        self._refuse_replay()
        self._check_live(shape)
        tensors = []
        for old, leaf in zip(storage.tensors(), storage.layout.leaves, strict=True):
            options = kept_options(old)
            if device is not None:
                options["device"] = device
            if dtype is not None and leaf.is_smooth(old):
                options["dtype"] = dtype
            options.setdefault("dtype", torch.get_default_dtype())
            size = (self._slots, *shape, *leaf.shape)
            tensors.append(torch.full(size, leaf.blank(fill), **options))
        storage.replace(tensors)
        self._point(0)
        return self.value

    def deinitialize(self, use_uninitialized: bool = False) -> Any:
        """Empty the storage, keeping its device, dtype and `requires_grad`, and return it.

        Args:
            use_uninitialized: Whether it becomes one of torch's uninitialised buffers or
                parameters. By default it gets the shape (0,).

        Examples:
            >>> record = RecordTensor(torch.nn.Module(), "x", 1.0, 3.0, torch.ones(2))
            >>> record.deinitialize().shape, record.peek()
            (torch.Size([0]), None)
        """
        self._empty(use_uninitialized)
        return self.value

    def _tensors(self) -> list[Tensor]:
        """The storage, if it can be used as a ring."""
        tensors = self._storage.tensors()
        first = tensors[0]
        refuse_replay(self._name, first)
        shape = first.shape if type(first) is Tensor or not is_ignored(first) else None
        if not shape or shape[0] != self._slots:
            raise RuntimeError(
                f"{self._name} is uninitialised. Use push() or initialize() first."
                if self.ignored
                else f"{self._name} expected storage with {self._slots} slots, and was given the "
                f"shape {list(self._size())}. Assign its value again, or use initialize()."
            )
        if is_broadcast(first):
            warnings.warn(
                f"DDP overwrites the history of {self._name} with rank 0's before each forward "
                "pass. Give it forward_sync_buffers=False (in older torch, broadcast_buffers).",
                stacklevel=2,
            )
        return tensors

    def _writable(self) -> Tensor | None:
        """The storage, if it is one buffer and nothing has to be done before a write."""
        storage = self._storage
        data = storage.buffers.get(storage.stem)
        refuse_replay(self._name, data)
        is_plain = type(data) is Tensor and not (data.requires_grad or storage.is_lent)
        return data if is_plain and not is_broadcast(data) else None  # type: ignore[arg-type]

    def _refuse_replay(self) -> None:
        refuse_replay(self._name, self._storage.tensors()[0])

    def _write(
        self,
        tensors: list[Tensor],
        values: Sequence[Any],
        write: Callable[[Tensor, Tensor], object],
        inplace: bool = False,
        cast: bool = False,
        slot: int | None = None,
    ) -> None:
        """Call `write(tensor, value)` for each leaf: on a copy only if autograd or a dtype asks.

        Naming the `slot`, if there is just one, saves a copy in the backward pass.
        """
        if self._storage.is_lent:
            self._storage.reclaim()
            tensors = self._storage.tensors()
        if len(tensors) > 1 or base_of(values[0]) is base_of(tensors[0]):
            own = list(map(base_of, tensors))  # A view of these would change while it is read.
            values = [v.clone() if any(base_of(v) is t for t in own) else v for v in values]
        recording = torch.is_grad_enabled()
        for key, tensor, value in zip(self._storage.keys, tensors, values, strict=True):
            if tensor.requires_grad or value.requires_grad or value.dtype != tensor.dtype:
                is_fixed = key in self._storage.parameters or (inplace and tensor.grad_fn is None)
                dtype = tensor.dtype
                if not (is_fixed or inplace or cast):
                    dtype = _promoted(tensor, value.dtype)
                self._warn_of_cast(value, dtype)
                value = (value.detach() if inplace or is_fixed or not recording else value).to(
                    dtype
                )
                if is_fixed:
                    tensor = tensor.detach()
                elif tensor.requires_grad or value.requires_grad or dtype != tensor.dtype:
                    # Also in place: the gradient must not reach what a slot held before.
                    tensor, value = tensor.to(dtype, copy=slot is None), send(value, tensor.device)
                    if slot is None:
                        write(tensor, value)
                    else:
                        tensor = tensor.select_scatter(value, 0, slot)
                    self._storage.put(key, tensor)
                    continue
            write(tensor, send(value, tensor.device))

    def _warn_of_cast(self, value: Tensor, dtype: torch.dtype) -> None:
        if dtype.is_floating_point or dtype.is_complex or dtype in (torch.bool, value.dtype):
            return
        if (
            is_readable(value)
            and not value.is_complex()
            and (value.to(dtype).double() != value.double()).any()
        ):
            warnings.warn(
                f"{self._name} holds {dtype}, to which this write casts values that do not fit. "
                "Start the record with floats, or cast the values yourself.",
                stacklevel=3,
            )

    def _allocate_for(self, obs: Any) -> None:
        storage, layout = self._storage, layout_of(obs)
        self._check_live(obs.shape)
        tensors, fill = [], self._first_fill
        parts = zip(layout.keys(storage.stem), layout.split(obs, obs.shape), strict=True)
        for (key, value), leaf in zip(parts, layout.leaves, strict=True):
            kept = kept_options(storage.get(key) if leaf.is_smooth(value) else None)
            options = {"dtype": value.dtype, **kept, "device": value.device}
            tensors.append(torch.full((self._slots, *value.shape), leaf.blank(fill), **options))
        storage.replace(tensors, layout)
        if fill:
            self._first_fill = 0
        self._point(0)

    def _check_live(self, shape: Sequence[int]) -> None:
        if self.live and not self._accepts((self._slots, *shape)):
            raise ValueError(self._misfit(shape))

    def _point(self, pointer: int) -> int:
        self._pointer = pointer = pointer % self._slots
        self._storage.show(self._pointer_name, pointer)
        return pointer

    @staticmethod
    def _slots_for(dt: float, duration: float, inclusive: bool) -> int:
        if not (0 < dt < math.inf and 0 <= duration < math.inf):
            raise ValueError(
                f"expected a finite step time above 0 and duration of 0 or more, got {dt} and "
                f"{duration}."
            )
        # 0.07 / 0.01 is a hair above 7.
        return max(math.ceil(float(duration) / float(dt) * (1 - 1e-12)) + bool(inclusive), 1)

    def _set_timing(self, dt: float, duration: float, inclusive: bool) -> None:
        self._slots = self._slots_for(dt, duration, inclusive)
        self._dt, self._duration, self._inclusive = float(dt), float(duration), bool(inclusive)
        for field in ("dt", "duration", "inclusive"):
            self._storage.show(f"_{self._name}_{field}", getattr(self, field))

    def _retime(self, dt: float, duration: float, inclusive: bool) -> None:
        slots = self._slots_for(dt, duration, inclusive)
        if slots != self._slots and not self.ignored:
            self._resize(0, slots)
        self._set_timing(dt, duration, inclusive)

    def _resize(self, dim: int, size: int) -> None:
        self.align()
        super()._resize(dim, size)

    def _start(self, tensors: list[Tensor], layout: Layout) -> None:
        if layout.entries is None and isinstance(tensors[0], nn.Parameter):
            self._storage.replace(tensors)  # So that the slots go into its data.
        super()._start([t.repeat(self._slots, *[1] * t.ndim) for t in tensors], layout)

    def _assign(self, value: Any) -> None:
        self._refuse_replay()
        super()._assign(value)
        if self.ignored:
            self._point(0)

    def _empty(self, lazy: bool = False) -> None:
        self._refuse_replay()
        super()._empty(lazy)
        self._point(0)

    def _accepts(self, shape: Sequence[int]) -> bool:
        return tuple(shape[:1]) == (self._slots,) and super()._accepts(shape)

    def _misfit(self, shape: Sequence[int], constraints: dict[int, int] | None = None) -> str:
        return f"{super()._misfit(shape, constraints)} Storage has {self._slots} slots in front."


def _promoted(history: Tensor, dtype: torch.dtype) -> torch.dtype:
    """torch's promotion, or a wider one if that would round the integers in the history."""
    promoted = torch.promote_types(history.dtype, dtype)
    may_round = promoted.is_floating_point and not history.is_floating_point()
    if (
        may_round
        and is_readable(history)
        and (history.to(promoted).to(history.dtype) != history).any()
    ):
        return torch.float64
    return promoted
