"""A loader whose first process reads the batches and sends the others their shares.

Accelerate's own joins and broadcasts tensor by tensor, with no hook for anything else.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher, skip_first_batches
from accelerate.utils import broadcast_object_list, send_to_device, slice_tensors
from torch.utils.data import IterableDataset

from tdinterop import NonTensorData, TensorCollection, TensorDict, distributed
from tdinterop.adapters.accelerate._flatten import flatten, has_container, unflatten
from tdinterop.adapters.accelerate._remainder import StepRows
from tdinterop.adapters.accelerate._sharding import BatchSharder, take


class DispatchOptions(NamedTuple):
    """The loader's options that Accelerate's dispatcher keeps private or ignores."""

    drop_last: bool
    even_batches: bool
    non_blocking: bool


class _Step(NamedTuple):
    """What every process must know of a step."""

    last: bool
    rows: StepRows
    state: Any


class Dispatcher(DataLoaderDispatcher):  # type: ignore[misc]
    """Wraps Accelerate's dispatcher, which still runs the epochs that hold no containers.

    The two share their attributes and compare equal, so the Accelerator's record of its loaders,
    which `save_state` and `prepare` go by, holds for both.
    """

    base_dataloader: Any
    end_of_dataloader: bool

    def __init__(self, stock: DataLoaderDispatcher, options: DispatchOptions) -> None:
        self.__dict__ = vars(stock)
        self.dispatch_options = options
        self.step_rows: StepRows | None = None

    def __eq__(self, other: object) -> bool:
        return getattr(other, "__dict__", None) is vars(self)

    def __hash__(self) -> int:
        return id(vars(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (vars(self),)

    def __len__(self) -> int:
        return max(int(super().__len__() - self.skip_batches), 0)

    def __iter__(self) -> Iterator[Any]:
        self.step_rows = None
        self.set_epoch(self.iteration)
        # On every process, since it draws a random number.
        batches = iter(self.base_dataloader)
        first, failure = [], None
        try:
            first = list(itertools.islice(batches, int(self.state.is_main_process)))
        except Exception as error:
            failure = error
        ours = has_container(first) or not first
        ours, failed = broadcast_object_list([ours, _describe(failure)])
        _raise_on_all_ranks(failure, failed)
        batches = itertools.chain(first, batches)
        del first
        yield from self._container_epoch(batches) if ours else self._stock_epoch(batches)

    def resumed(self, steps: int) -> Dispatcher:
        """A loader for the rest of the epoch, whose last step is filled with the same rows."""
        out = _restore(self.__dict__)
        out.skip_batches += steps
        indexed = self.batch_sampler is not None and not isinstance(self.dataset, IterableDataset)
        if indexed and out.skip_batches > 1:
            out.base_dataloader = skip_first_batches(self).base_dataloader
            each = self._batches_a_step()
            gap = _Gap(self.batch_sampler, each, each * out.skip_batches)
            out.batch_sampler.batch_sampler = gap
            out.batch_sampler.sampler = getattr(self.batch_sampler, "sampler", None)  # set_epoch
            out.skip_batches = 1
        return out

    def _batches_a_step(self) -> int:
        return 1 if self.split_batches or self.submesh_tp else int(self.state.num_processes)

    def _stock_epoch(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Accelerate starts the loader itself, and a stream may not give its first batch twice.
        epoch, loader = super().__iter__(), self.base_dataloader
        self.base_dataloader = _StartedLoader(loader, batches)
        try:
            first = list(itertools.islice(epoch, 1))
        finally:
            self.base_dataloader = loader
        while first:
            yield first.pop()
        yield from epoch

    def _container_epoch(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.begin()
        steps = itertools.islice(self._steps(batches), self.skip_batches, None)
        while not self.end_of_dataloader:
            batch, step = self._next_share(steps)
            if step is None:
                break
            if step.state is not None:
                self.dl_state_dict = step.state
            if step.last:
                self.end_of_dataloader = True
                self.remainder, self.step_rows = step.rows.real, step.rows
            yield send_to_device(batch, self.state.device, self.dispatch_options.non_blocking)
        self.iteration += 1
        self.end()

    def _steps(self, batches: Iterator[Any]) -> Iterator[tuple[list[Any], _Step]]:
        """On the first process: each step's shares. It reads one step ahead to find the last."""
        count, each = self.state.num_processes, self._batches_a_step()
        options = self.dispatch_options
        slice_fn = None if self.slice_fn is slice_tensors else self.slice_fn
        sharder = BatchSharder(count, self.split_batches, slice_fn)

        def read() -> list[Any]:
            group = list(itertools.islice(batches, each))
            if options.drop_last and len(group) < each:
                return []
            return group * count if self.submesh_tp and not self.split_batches else group

        group = read()
        filler = take(group[0], slice(count)) if group and options.even_batches else None
        while group:
            state, following = self._position(), read()
            last = not following
            shares, step_rows = sharder.shard(group, filler if last else None, last=last)
            yield shares, _Step(last, step_rows, self._position() if last else state)
            group = following

    def _position(self) -> Any:
        stateful = hasattr(self.base_dataloader, "state_dict")
        return self.base_dataloader.state_dict() if stateful else None

    def _next_share(self, steps: Iterator[tuple[list[Any], _Step]]) -> tuple[Any, _Step | None]:
        count = self.state.num_processes
        if count == 1:
            shares, step = next(steps, ([None], None))
            return shares[0], step
        messages, failure = None, None
        if self.state.is_main_process:
            try:
                shares, step = next(steps, ([None] * count, None))
                messages = [_to_message(share, step, None) for share in shares]
            except Exception as error:
                messages, failure = [_to_message(None, None, _describe(error))] * count, error
        message = distributed.scatter(messages)
        layout, step, failed = message["header"]
        _raise_on_all_ranks(failure, failed)
        return unflatten(message.exclude("header").values(), layout), step


def _to_message(share: Any, step: _Step | None, failed: str | None) -> TensorCollection:
    parts, layout = flatten(share)
    entries = {str(number): part for number, part in enumerate(parts)}
    return TensorDict({**entries, "header": NonTensorData((layout, step, failed))}, [])


def _describe(error: Exception | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}"


def _raise_on_all_ranks(own: Exception | None, described: str | None) -> None:
    if own is not None:
        raise own
    if described is not None:
        raise RuntimeError(f"the first process failed to load a batch. {described}")


def _restore(attributes: dict[str, Any]) -> Dispatcher:
    loader = object.__new__(Dispatcher)
    loader.__dict__ = dict(attributes)
    return loader


class _StartedLoader:
    """Stands for a DataLoader whose iteration has begun."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


@dataclass
class _Gap:
    """A batch sampler without the batches from `start` to `stop`."""

    batches: Any
    start: int
    stop: int

    def __iter__(self) -> Iterator[Any]:
        return (rows for i, rows in enumerate(self.batches) if not self.start <= i < self.stop)

    def __len__(self) -> int:
        return min(len(self.batches), self.start) + max(len(self.batches) - self.stop, 0)
