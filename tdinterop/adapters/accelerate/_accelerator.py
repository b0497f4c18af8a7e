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
    """An Accelerator that takes containers with every kind of entry, and gives containers back."""

    def gather(self, tensor: _T) -> _T:
        """Every process's rows as one container, in the order of the processes."""
        if has_container(tensor):
            return gather(self, tensor)
        # A Loader's batches differ in length between the processes, which Accelerate cannot take.
        is_uneven = isinstance(self.gradient_state.active_dataloader, PreparedLoader)
        has_rows = tensor.ndim if isinstance(tensor, Tensor) else has_container(tensor, Tensor)
        if is_uneven and has_rows and self.num_processes > 1:
            return gather_tensors(self, tensor)
        return super().gather(tensor)  # type: ignore[no-any-return]

    def gather_for_metrics(self, input_data: _T, use_gather_object: bool = False) -> _T:
        """Like `gather`, less the rows that the running loader repeated to fill its last step."""
        whole = isinstance(input_data, TensorCollection)
        if whole or (not use_gather_object and has_container(input_data)):
            return gather_for_metrics(self, input_data)
        return super().gather_for_metrics(input_data, use_gather_object)  # type: ignore[no-any-return]

    def reduce(self, tensor: _T, reduction: str = "sum", scale: float = 1.0) -> _T:
        """A copy with every number combined across the processes. Python objects stay local."""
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
        """Pad `dim` to its greatest size on any process. A batch dim gains blank rows."""
        stock = super().pad_across_processes
        return _each(
            tensor,
            lambda container: pad_across_processes(container, dim, pad_index, pad_first),
            lambda other: stock(other, dim, pad_index, pad_first),
        )

    @contextlib.contextmanager
    def split_between_processes(self, inputs: _T, apply_padding: bool = False) -> Iterator[_T]:
        """This process's share of the rows. Padding repeats the last row."""
        if not (isinstance(inputs, Mapping) and has_container(inputs)):
            with super().split_between_processes(inputs, apply_padding) as share:
                yield share
            return
        count = _common_length(inputs)
        indices = list(range(count))
        with super().split_between_processes(indices, apply_padding and count > 0) as rows:
            yield inputs if self.num_processes == 1 else _take(inputs, rows)

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """As Accelerate's, which passes over a `Loader` because it is no DataLoader."""
        places = [None] * len(args) if device_placement is None else device_placement
        own = [
            self.prepare_data_loader(arg, place) if isinstance(arg, Loader) else arg
            for arg, place in zip(args, places, strict=True)
        ]
        return super().prepare(*own, device_placement=device_placement)

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """As Accelerate's. Under mixed precision, outputs keep their names, specs and masks."""
        prepared = super().prepare_model(model, *args, **kwargs)
        keep_containers(model)
        return prepared

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Accelerate's loader, or one that can dispatch containers too. `prepare` calls this."""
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
        """A loader that goes on after `num_batches` steps of a prepared one."""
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
