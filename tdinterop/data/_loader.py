"""Batches for a training loop: each row once an epoch, on any number of ranks."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch

from tdinterop._collate import Collator
from tdinterop._errors import ArgumentError, EntryTypeError, warn
from tdinterop._keys import Key, to_path
from tdinterop._methods.placement import Device, to_device
from tdinterop.data._devices import on_device
from tdinterop.data._feeding import Block, blocks, blocks_from_workers, split
from tdinterop.data._order import WORKER, Ints
from tdinterop.data._position import Batching, Position
from tdinterop.data._ranks import Agreement, check_launch, check_ranks, find_ranks
from tdinterop.data._schedule import RowSchedule, Schedule
from tdinterop.data._sources import digest, to_source
from tdinterop.data._tokens import TokenSchedule, check_lengths


class Loader:
    """Batches of a container or a data set. Each pass over it is the next epoch.

    An epoch has each row exactly once over all ranks, and all ranks take as many steps.

    Args:
        data: A container, or what `open_dataset`, `wrap_dataset` or `mix` gives.
        batch_size: The most rows in a batch of this rank.
        shuffle: Whether each epoch has an order of its own.
        seed: With the epoch and the number of ranks, it fixes the order. All ranks need the same.
        drop_last: Leave out the rows that do not fill a batch on every rank.
        collate_fn: Finishes each batch, which it gets as a container. A `Collator` pads.
        max_tokens: Make batches of rows of similar lengths, with at most this many items once
            they are padded.
        length: For `max_tokens`, the key of the ragged entry whose items count.
        num_workers: The processes that gather and collate. They do not change the order.
        device: Where batches go. They are pinned, and copied while the step before them runs.
        rank: This process's number. By default it is torch.distributed's, when a pass starts.
        world_size: The number of ranks. With 1, this process gets every row.
        buffer_bytes: How much of the files is shuffled at once. By default 64 MiB, or what
            8 Parquet row groups or remote files need, up to 1 GiB.

    Raises:
        TypeError: If the data has no length, as a stream has none.
        ValueError: If the options do not go together, or a row is over `max_tokens`.
        KeyError: If the data lacks the key `length`.

    Examples:
        >>> loader = Loader(TensorDict(x=torch.arange(5), batch_size=[5]), batch_size=2)
        >>> [batch["x"].tolist() for batch in loader]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        max_tokens: int | None = None,
        length: Key | None = None,
        num_workers: int = 0,
        device: Device | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        buffer_bytes: int | None = None,
    ) -> None:
        self._data, self._source = data, to_source(data)
        self._batch_size = _count("batch_size", batch_size, 1)
        self._max_tokens = _count("max_tokens", max_tokens, 1)
        self._num_workers = _count("num_workers", num_workers, 0) or 0
        self._ranks = check_ranks(_count("rank", rank, 0), _count("world_size", world_size, 1))
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._seed = _count("seed", seed, 0) or 0
        self._collate = collate_fn
        self._device = None if device is None else torch.device(device)
        if batch_size is None and max_tokens is None:
            raise ArgumentError("give a batch_size, or max_tokens with length.")
        if (max_tokens is None) != (length is None):
            raise ArgumentError("max_tokens and length go together, as in length='input_ids'.")
        if max_tokens is not None and drop_last:
            raise ArgumentError("max_tokens leaves no short last batch, so it takes no drop_last.")
        if collate_fn is not None and not callable(collate_fn):
            raise EntryTypeError(f"expected a function as collate_fn, got {collate_fn!r:.60}.")
        self._lengths = None if length is None else self._padded_lengths(length)
        self._lengths_id = None if length is None else f"{digest(self._lengths):016x}"
        buffer_bytes = _count("buffer_bytes", buffer_bytes, 1)
        self._buffer_rows = self._source.buffer_rows(buffer_bytes, self._shuffle)
        self._position = self._start_of(0)
        self._has_begun = False  # Whether a pass has begun at `_position`.
        self._is_resumed = False  # Whether that pass began in the middle.
        self._asked: int | None = None  # The epoch from `set_epoch`, until a pass begins.
        self._unfinished: dict[int, Position] = {}  # The open passes that are in their middle.
        self._planned: tuple[Position, Schedule] | None = None
        settings = (self._source.count, batch_size, max_tokens, self._shuffle)
        self._agreement = Agreement(settings) if world_size is None else None
        self._passes = 0

    @property
    def dataset(self) -> Any:
        """The data that was given."""
        return self._data

    @property
    def batch_size(self) -> int | None:
        """The most rows in a batch of this rank."""
        return self._batch_size

    @property
    def rank(self) -> int:
        """This process's number."""
        return find_ranks(*self._ranks)[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that share an epoch."""
        return find_ranks(*self._ranks)[1]

    @property
    def epoch(self) -> int:
        """The number of the epoch that is under way, or else of the next."""
        return self._position.epoch

    @property
    def batch_sampler(self) -> _Epochs:
        """Only for Lightning, which calls `batch_sampler.sampler.set_epoch`."""
        return _Epochs(self)

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch the next pass is. A position that was just loaded in it is kept.

        Args:
            epoch: Its number, from 0.

        Raises:
            TypeError: If it is no integer.
            ValueError: If it is negative.

        Examples:
            >>> loader = Loader(TensorDict(x=torch.arange(9), batch_size=[9]), 9, shuffle=True)
            >>> first = [batch["x"].tolist() for batch in loader]
            >>> loader.set_epoch(0)
            >>> [batch["x"].tolist() for batch in loader] == first
            True
        """
        self._asked = epoch = _count("epoch", epoch, 0) or 0
        self._warn_of_a_peek()
        if self._has_begun or epoch != self._position.epoch:
            self._position, self._has_begun = self._start_of(epoch), False

    def state_dict(self) -> dict[str, Any]:
        """A few numbers, the same on every rank, that say which batches have been handed out.

        Examples:
            >>> data = TensorDict(x=torch.arange(5), batch_size=[5])
            >>> first, second = Loader(data, 2), Loader(data, 2)
            >>> _ = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> [batch["x"].tolist() for batch in second]
            [[2, 3], [4]]
        """
        if self._unfinished and id(self._position) not in self._unfinished:
            warn(
                "a pass is under way, but this state is that of a later pass or set_epoch() call. "
                "Save it before those, or use another Loader inside the loop."
            )
        return self._position.to_state(self._source.fingerprint) | {"lengths": self._lengths_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position, with its seed.

        See `state_dict` for an example.

        Args:
            state: From `state_dict`, with any number of ranks and any batch size.

        Raises:
            ValueError: If it was saved with other data, or another way to order it.
        """
        position = Position.from_state(state, self._source.fingerprint)
        if position.shuffle != self._shuffle:
            raise ArgumentError(f"this state was saved with shuffle={position.shuffle}.")
        if any(bool(s.batching.max_tokens) != bool(self._max_tokens) for s in position.stages):
            saved = "without" if self._max_tokens else "with"
            raise ArgumentError(
                f"this state was saved in the middle of an epoch {saved} max_tokens."
            )
        if position.stages and state.get("lengths") != self._lengths_id:
            raise ArgumentError(
                "this state was saved with other lengths: another key, or a collator that rounds "
                "or truncates them otherwise."
            )
        self._schedule(position.dealt_as(self._batching()))  # It refuses impossible steps.
        self._position, self._has_begun, self._seed = position, False, position.seed
        self._asked, self._is_resumed, self._unfinished = None, False, {}

    def __len__(self) -> int:
        """The number of steps in the epoch, with those before a loaded position."""
        position = self._position.dealt_as(self._batching())
        return sum(stage.steps for stage in position.stages[:-1]) + self._schedule(position).steps

    def __iter__(self) -> Iterator[Any]:
        self._warn_of_a_peek()
        start = self._next_start() if self._has_begun else self._position
        self._position = position = start.dealt_as(self._batching())
        self._has_begun, self._asked, stage = True, None, position.stages[-1]
        self._is_resumed = any(each.steps for each in position.stages)
        schedule, second = self._schedule(position), stage.steps + 2
        if self._agreement is not None and self._ranks[1] is None:
            check_launch()
        if schedule.has_empty_batches:
            warn(
                "there are too few rows for one on every rank at each step, so some batches are "
                "empty, and a mean over them is NaN. Use drop_last=True, or larger batches."
            )
        if not self._passes:
            self._agree("seed", self._seed, "Give all one seed and the same data, or world_size=1.")
        with ExitStack() as stack:
            unfinished = self._unfinished
            stack.callback(unfinished.pop, id(position), None)
            for value, sizes in self._blocks(position, schedule, stack):
                for batch in [value] if sizes is None else split(value, sizes):
                    stage.steps += 1
                    if stage.steps == schedule.steps:
                        unfinished.pop(id(position), None)
                        self._is_resumed = False
                    elif stage.steps == second:  # One batch may be a mere look.
                        unfinished[id(position)], self._is_resumed = position, False
                    # Again at each step, since the loop may have made a pass of its own.
                    self._position, self._has_begun = position, True
                    yield batch
        self._passes += 1
        self._agree(str(self._passes), position.epoch, "Call set_epoch() on all before each pass.")
        if self._has_begun:
            self._position, self._is_resumed = position, False
            self._position, self._has_begun = self._next_start(), False

    def __repr__(self) -> str:
        limits = {"batch_size": self._batch_size, "max_tokens": self._max_tokens}
        shown = "".join(f"{name}={value}, " for name, value in limits.items() if value)
        return f"Loader(rows={self._source.count}, {shown}shuffle={self._shuffle})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planned": None, "_unfinished": {}}

    def _rows(self) -> list[Ints]:
        """The row numbers of each batch that this rank has yet to get in the epoch."""
        position = self._position.dealt_as(self._batching())
        windows = self._schedule(position).windows(self.rank, position.stages[-1].steps)
        return [rows for w in windows for rows in np.split(w.rows, np.cumsum(w.sizes)[:-1])]

    def _steps_done(self) -> int:
        return sum(stage.steps for stage in self._position.stages)

    def _seek(self, steps: int) -> None:
        """Make the next pass begin after `steps` steps of the epoch, for a framework's resume."""
        if steps < 0:
            raise ArgumentError(f"expected 0 or more steps to skip, got {steps}.")
        self.set_epoch(self.epoch)
        if self._steps_done() != steps:  # Or a loaded state has said so already.
            is_over = not steps and self._steps_done() == len(self)
            position = self._start_of(self.epoch + is_over).dealt_as(self._batching())
            position.stages[-1].steps = min(steps, self._schedule(position).steps)
            self._position = position

    def _adopt(
        self, device: torch.device | None = None, ranks: tuple[int, int] | None = None
    ) -> None:
        """Take a framework's device, and its rank and world size, where none were given."""
        if self._device is None and device is not None and device.type != "cpu":
            self._device = device
        if ranks is not None and self._agreement is not None:  # It has none if ranks were given.
            self._ranks = (None, None) if ranks == find_ranks(None, None) else ranks

    def _start_of(self, epoch: int) -> Position:
        whole_units = self._source.whole_units()
        return Position(self._seed, self._shuffle, epoch, self._buffer_rows, whole_units)

    def _next_start(self) -> Position:
        return self._start_of(self.epoch + 1 if self._asked is None else self._asked)

    def _warn_of_a_peek(self) -> None:
        if self._has_begun and self._is_resumed:
            warn(
                "the pass from the loaded position was left after one batch, and that position is "
                "lost. Look at a batch before load_state_dict(), or load the state again."
            )
        self._is_resumed = False

    def _batching(self) -> Batching:
        limits = self._batch_size or 0, self._max_tokens or 0
        return Batching(self.world_size, *limits, self._drop_last)

    def _schedule(self, position: Position) -> Schedule:
        if self._lengths is None:
            return RowSchedule(self._source, position)
        # This one sorts all the rows, so it is kept. The steps of the last stage do not alter it.
        key = position.dealt_as(position.stages[-1].batching)
        steps, key.stages[-1].steps = key.stages[-1].steps, 0
        if self._planned is None or self._planned[0] != key or steps > self._planned[1].steps:
            self._planned = key, TokenSchedule(self._source, position, self._lengths)
        return self._planned[1]

    def _blocks(self, position: Position, schedule: Schedule, stack: ExitStack) -> Iterator[Block]:
        start, rank, collate = position.stages[-1].steps, self.rank, self._collate
        windows = schedule.windows(rank, start)
        if self._num_workers:
            seed = (position.seed, position.epoch, WORKER, rank, len(position.stages), start)
            found = blocks_from_workers(self._source, windows, collate, self._num_workers, seed)
        else:
            found = blocks(self._source, windows, collate)
        stack.enter_context(closing(found))
        device = to_device(self._device)
        return found if device is None else on_device(found, device)

    def _padded_lengths(self, key: Key) -> Ints:
        path = to_path(key)
        if path is None:
            raise EntryTypeError(f"expected a key as length, got {key!r:.60}.")
        lengths, collate = self._source.lengths(path), self._collate
        if isinstance(collate, Collator):
            limit = collate._max_length if collate._truncate and path in collate._pad else None
            multiple = collate._multiple_of if path in collate._pad else 1
        else:  # The collators of Transformers, and the adapter's.
            limit, multiple = None, getattr(collate, "pad_to_multiple_of", None) or 1
        lengths = lengths if limit is None else np.minimum(lengths, limit)
        lengths = lengths + -lengths % multiple
        check_lengths(lengths, self._max_tokens or 0)
        return lengths

    def _agree(self, topic: str, order: int, fix: str) -> None:
        if self._agreement is not None and self.world_size > 1:
            self._agreement.check(topic, (self._shuffle and order, self._source.fingerprint), fix)


class _Epochs:
    """Lightning loads no state that was saved between epochs, but says which one is next."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def sampler(self) -> _Epochs:
        """The same object."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """As the Loader's."""
        loader = self._loader
        loader.set_epoch(epoch)
        if len(loader._position.dealt_as(loader._batching()).stages) > 1:
            warn(
                "this epoch goes on with other ranks or another batch size, but Lightning takes "
                "all epochs for equally long, so it may cut some short. Make such a change at a "
                "checkpoint between epochs."
            )


def _count(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise EntryTypeError(f"expected an integer as {name}, got {value!r:.60}.")
    if operator.index(value) < least:
        raise ArgumentError(f"expected a {name} of at least {least}, got {value}.")
    return operator.index(value)
