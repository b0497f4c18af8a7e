"""The subclass. Each method hands what holds no container to Accelerate."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import accelerate
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard
from torch import Tensor

from tdinterop import TensorCollection, distributed
from tdinterop.adapters._stateful import hide_state
from tdinterop.adapters.accelerate._dispatching import Dispatcher, DispatchOptions
from tdinterop.adapters.accelerate._flatten import has_container, map_leaves
from tdinterop.adapters.accelerate._gathering import gather, gather_for_metrics, gather_tensors
from tdinterop.adapters.accelerate._padding import pad_across_processes
from tdinterop.adapters.accelerate._precision import keep_containers
from tdinterop.adapters.accelerate._prepared import PreparedLoader
from tdinterop.adapters.accelerate._remainder import CountedStream
from tdinterop.data import Loader

_T = TypeVar("_T")
# Accelerate sums for "none" too.
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "max", "none": "sum"}


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An Accelerator that takes containers with every kind of entry, and gives containers back.

    It has the arguments of `accelerate.Accelerator`, to which it leaves all that holds no
    container. It also prepares a `tdinterop.data.Loader`.

    Examples:
        >>> from tdinterop.data import Loader
        >>> data = TensorDict(x=torch.ones(3), name=["a", "b", "c"], batch_size=[3])
        >>> accelerator = Accelerator(cpu=True)
        >>> loader = accelerator.prepare(Loader(data, batch_size=2))
        >>> [accelerator.gather_for_metrics(batch)["name"] for batch in loader]
        [['a', 'b'], ['c']]
    """

    def gather(self, tensor: _T) -> _T:
        """Every process's rows as one detached container, in the order of the processes.

        Processes may hold different numbers of rows, and rows of different shapes become ragged.
        A container with no batch dims counts as one row.

        Args:
            tensor: A container, or a tuple, list or mapping with containers in it. Anything else
                goes to Accelerate, but in a `Loader`'s loop tensors too may differ in length.

        Raises:
            RuntimeError: If the processes' containers cannot be joined, as when their keys differ.

        Examples:
            >>> Accelerator(cpu=True).gather(TensorDict(loss=torch.tensor(0.5)))["loss"].tolist()
            [0.5]
        """
        if has_container(tensor):
            return gather(self, tensor)
        # A Loader's batches differ in length between the processes, which Accelerate cannot take.
        is_uneven = isinstance(self.gradient_state.active_dataloader, PreparedLoader)
        has_rows = tensor.ndim if isinstance(tensor, Tensor) else has_container(tensor, Tensor)
        if is_uneven and has_rows and self.num_processes > 1:
            return gather_tensors(self, tensor)
        return super().gather(tensor)  # type: ignore[no-any-return]

    def gather_for_metrics(self, input_data: _T, use_gather_object: bool = False) -> _T:
        """Like `gather`, less the rows that the running loader repeated to fill its last step.

        See `Accelerator` for an example.

        Args:
            input_data: A container with a row for each row of the batch, or a tuple, list or
                mapping with such containers in it. Anything else goes to Accelerate.
            use_gather_object: Have Accelerate gather it as Python objects. It has no effect when
                `input_data` is itself a container.

        Raises:
            RuntimeError: If it cannot tell which rows are repeats, as after filtering the last
                batch, or if the processes fall out of step with `even_batches=False`.
        """
        whole = isinstance(input_data, TensorCollection)
        if whole or (not use_gather_object and has_container(input_data)):
            return gather_for_metrics(self, input_data)
        return super().gather_for_metrics(input_data, use_gather_object)  # type: ignore[no-any-return]

    def reduce(self, tensor: _T, reduction: str = "sum", scale: float = 1.0) -> _T:
        """A copy with every number combined across the processes. Python objects stay local.

        Args:
            tensor: A container, or a tuple, list or mapping with containers in it. Anything else
                goes to Accelerate.
            reduction: "sum", "mean" or "max". "none" sums, as in Accelerate. Cast integers before
                a mean.
            scale: Accelerate's factor for XLA. It does not apply to containers.

        Raises:
            ValueError: If `reduction` is none of those.
            RuntimeError: If the processes' containers differ in their keys, shapes or dtypes.

        Examples:
            >>> counts = TensorDict(right=torch.tensor(3), seen=torch.tensor(4))
            >>> total = Accelerator(cpu=True).reduce(counts, "sum")
            >>> (total["right"] / total["seen"]).item()
            0.75
        """
        stock = super().reduce

        def reduce(container: TensorCollection) -> TensorCollection:
            if reduction not in _REDUCTIONS:
                raise ValueError(f"expected one of {list(_REDUCTIONS)}, got {reduction!r}.")
            if self.num_processes == 1:
                return TensorCollection.clone(container)
            own = TensorCollection.clone(TensorCollection.detach(container))
            return distributed.all_reduce(own, _REDUCTIONS[reduction])

        return _each(tensor, reduce, lambda other: stock(other, reduction, scale))

    def pad_across_processes(
        self, tensor: _T, dim: int = 0, pad_index: float = 0, pad_first: bool = False
    ) -> _T:
        """Pad `dim` to its greatest size on any process. A batch dim gains blank rows.

        Args:
            tensor: A container, or a tuple, list or mapping with containers in it. Anything else
                goes to Accelerate.
            dim: A batch dim, or a dim to pad in each dense tensor that has it. A negative one
                never means the first batch dim.
            pad_index: The fill of tensors. Bools get False unless it is 1. New ragged rows are
                empty, and new objects are None.
            pad_first: Put the padding before the data.

        Raises:
            ValueError: If the dtype of an entry that needs padding cannot hold `pad_index`.

        Examples:
            >>> batch = TensorDict(ids=torch.tensor([[7, 8]]), batch_size=[1])
            >>> padded = Accelerator(cpu=True).pad_across_processes(batch, dim=1, pad_index=-100)
            >>> padded["ids"].tolist()  # No other process has longer rows.
            [[7, 8]]
        """
        stock = super().pad_across_processes
        return _each(
            tensor,
            lambda container: pad_across_processes(container, dim, pad_index, pad_first),
            lambda other: stock(other, dim, pad_index, pad_first),
        )

    @contextlib.contextmanager
    def split_between_processes(self, inputs: _T, apply_padding: bool = False) -> Iterator[_T]:
        """A context that gives this process its share of the rows.

        Args:
            inputs: A container, or a dict with containers in it, each value of which is split.
                Anything else goes to Accelerate, so a list of containers is split as a list.
            apply_padding: Repeat the last row until all processes have as many.

        Raises:
            ValueError: If a container has no batch dims, or a dict's values differ in length.

        Examples:
            >>> prompts = TensorDict(text=["a", "b", "c"], batch_size=[3])
            >>> with Accelerator(cpu=True).split_between_processes(prompts) as mine:
            ...     print(mine["text"])  # All of them, since this process is alone.
            ['a', 'b', 'c']
        """
        if not (isinstance(inputs, Mapping) and has_container(inputs)):
            with super().split_between_processes(inputs, apply_padding) as share:
                yield share
            return
        count = _common_length(inputs)
        indices = list(range(count))
        with super().split_between_processes(indices, apply_padding and count > 0) as rows:
            yield inputs if self.num_processes == 1 else _take(inputs, rows)

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Make models, optimizers, schedulers and loaders ready, as Accelerate does.

        It also takes a `Loader`, which Accelerate would pass over because it is no DataLoader.
        See `Accelerator` for an example.

        Args:
            *args: What to prepare. They come back in the same order.
            device_placement: For each of them, whether it goes to the device. By default the
                accelerator's own option decides.

        Raises:
            ValueError: If `prepare_data_loader` refuses a `Loader`, or `device_placement` has
                another length than `args`.
        """
        places = [None] * len(args) if device_placement is None else device_placement
        own = [
            self.prepare_data_loader(arg, place) if isinstance(arg, Loader) else arg
            for arg, place in zip(args, places, strict=True)
        ]
        return super().prepare(*own, device_placement=device_placement)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Make one model ready, as Accelerate does. `prepare` calls this.

        Under mixed precision, outputs keep their names, specs and masks.
        See `Accelerator` for an example.

        Args:
            model: The module.
            *args: Accelerate's further arguments.
            **kwargs: The same by name, such as `evaluation_mode`.
        """
        prepared = super().prepare_model(model, *args, **kwargs)
        keep_containers(model)
        return prepared

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Accelerate's loader, or one that can dispatch containers too. `prepare` calls this.

        A `Loader` shards itself. It gets the device, and its position goes into `save_state`.
        See `Accelerator` for an example.

        Args:
            data_loader: A DataLoader or a `Loader`.
            device_placement: Whether batches go to the device. By default the accelerator's own
                option decides.
            slice_fn_for_dispatch: Accelerate's option, for cutting up a dispatched batch.

        Raises:
            ValueError: If a `Loader` meets `split_batches=True`, or has more ranks than the
                data-parallel group.
        """
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        if isinstance(data_loader, Loader):
            return self._prepare_own(data_loader, device_placement)
        if self.use_stateful_dataloader and isinstance(data_loader.dataset, TensorCollection):
            data_loader = hide_state(copy.copy(data_loader))
        loader = super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        if loader is data_loader:
            return loader
        if isinstance(loader, DataLoaderDispatcher):
            options = DispatchOptions(data_loader.drop_last, self.even_batches, self.non_blocking)
            return Dispatcher(loader, options)
        shard = getattr(loader, "dataset", None)
        if isinstance(shard, IterableDatasetShard):
            shard.dataset = CountedStream(shard.dataset)
        return loader

    def _prepare_own(self, loader: Loader, device_placement: bool | None) -> PreparedLoader:
        prepared = PreparedLoader(loader, self)
        if self.device_placement if device_placement is None else device_placement:
            loader._adopt(device=self.device)
        self.register_for_checkpointing(loader)
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """A loader that goes on after `num_batches` steps of a prepared one.

        Args:
            dataloader: What `prepare` returned.
            num_batches: The steps to leave out. For a `Loader` they count from the epoch's start,
                so those that a loaded state has done are not skipped twice.

        Examples:
            >>> data = TensorDict(name=["a", "b", "c"], batch_size=[3])
            >>> accelerator = Accelerator(cpu=True)
            >>> loader = accelerator.prepare(torch.utils.data.DataLoader(data, batch_size=2))
            >>> [batch["name"] for batch in accelerator.skip_first_batches(loader, 1)]
            [['c']]
        """
        if isinstance(dataloader, (Dispatcher, PreparedLoader)):
            return dataloader.resumed(num_batches)
        rest = super().skip_first_batches(dataloader, num_batches)
        if hasattr(dataloader, "iteration"):  # Older versions would shuffle as in the first epoch.
            rest.iteration = dataloader.iteration
        return rest


def _each(tree: _T, ours: Callable[[Any], Any], stock: Callable[[Any], Any]) -> _T:
    def either(leaf: Any) -> Any:
        return ours(leaf) if isinstance(leaf, TensorCollection) else stock(leaf)

    return map_leaves(either, tree) if has_container(tree) else stock(tree)  # type: ignore[no-any-return]


def _common_length(inputs: Any) -> int:
    if isinstance(inputs, TensorCollection) and not inputs.batch_size:
        raise ValueError(
            "split_between_processes expected a container with rows, got one with no batch dims. "
            "Give it a batch_size."
        )
    if isinstance(inputs, TensorCollection) or not isinstance(inputs, Mapping):
        return len(inputs)
    lengths = {key: _common_length(value) for key, value in inputs.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"split_between_processes expected values of one length, got {lengths}.")
    return max(lengths.values(), default=0)


def _take(inputs: Any, rows: list[int]) -> Any:
    if isinstance(inputs, (TensorCollection, Tensor)) or hasattr(inputs, "__array__"):
        start = rows[0] if rows else 0
        is_run = len(set(rows)) == len(rows)  # Then a view will do.
        return inputs[start : start + len(rows)] if is_run else inputs[rows]
    if isinstance(inputs, Mapping):
        return {key: _take(value, rows) for key, value in inputs.items()}
    items = [inputs[row] for row in rows]
    return tuple(items) if isinstance(inputs, tuple) else items
