"""Functions and actors on containers."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pyarrow as pa
import ray.data

from tdinterop import TensorCollection
from tdinterop.adapters.arrow._reading import template_of
from tdinterop.adapters.ray._batches import check_dataset, read_block
from tdinterop.adapters.ray._classes import Classes
from tdinterop.adapters.ray._meanings import (
    Marker,
    Meanings,
    check_agree,
    classes_of,
    meanings_of,
    unmarked,
)
from tdinterop.adapters.ray._notes import labels_digest
from tdinterop.adapters.ray._reading import Reader
from tdinterop.adapters.ray._writing import Writer


def map_batches(
    ds: ray.data.Dataset,
    fn: Callable[..., Any],
    *,
    like: TensorCollection | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """Transform a Ray data set by a function that takes a container and returns or yields some.

    Args:
        ds: Any Ray data set. Nothing runs until the result is read.
        fn: It gets a copy of the rows, and may change it. A class is made once in each actor,
            and its instance is called. Its `__call__` may be `async`.
        like: A template to `conform` each batch to, before `fn` gets it.
        **options: For Ray's `map_batches`, such as `batch_size`, `compute`, `num_gpus` and
            `fn_constructor_args`.

    Raises:
        TypeError: If `ds` is no Ray data set, `fn` is not callable, `like` is no container, or
            `batch_format` is given. A result of `fn` that is no container fails the job later, as
            do blocks in one batch, or results, whose classes, units or columns differ.

    Examples:
        >>> import ray.data
        >>> doubled = map_batches(ray.data.range(3), lambda td: td.set("twice", 2 * td["id"]))
        >>> from_ray(doubled.sort("id"))["twice"]
        tensor([0, 2, 4])
    """
    check_dataset(ds, "map_batches")
    if not callable(fn):
        raise TypeError(f"map_batches: expected a function or a class, got {type(fn).__name__}.")
    if "batch_format" in options:
        raise TypeError("map_batches: fn always gets a container. Leave out batch_format.")
    like = template_of(like, "map_batches")
    step = _Step(like)
    if options.get("batch_size") is not None:
        # Ray would join the blocks under the first one's specs, before we saw them.
        if like is None:
            mark: Any = Marker(step.classes).mark
            ds = ds.map_batches(mark, batch_format="pyarrow", batch_size=None, zero_copy_batch=True)
        else:
            ds = map_batches(ds, lambda td: td, like=like, batch_size=None)
    wrapper: Any = _actor(fn, step) if inspect.isclass(fn) else _task(fn, step)
    wrapper.__name__ = getattr(fn, "__name__", type(fn).__name__)  # For Ray's progress and logs.
    return ds.map_batches(wrapper, batch_format="pyarrow", **options)


class _Step:
    """The conversions around one function."""

    def __init__(self, like: TensorCollection | None) -> None:
        self._like, self.classes = like, Classes()
        keys = () if like is None else TensorCollection.keys(like, True, True)
        specs = [TensorCollection.spec(like, key) for key in keys if like is not None]
        self._fixed = {labels_digest(spec) for spec in specs if spec and spec.labels}
        self._meanings: Meanings = {}

    def read(self, table: pa.Table) -> tuple[TensorCollection, Writer]:
        """The batch, and the writer for what is made of it."""
        self.classes.arrive()
        reader = Reader()
        td = read_block(unmarked(table), self._like, reader)
        return td, Writer(reader.fixed | self._fixed, reader.dense)

    def run(self, fn: Callable[..., Any], table: pa.Table, *args: Any, **options: Any) -> Any:
        """The blocks that `fn` makes of one."""
        td, writer = self.read(table)
        result = fn(td, *args, **options)
        for part in result if inspect.isgenerator(result) else [result]:
            yield self.write(writer, part)

    def write(self, writer: Writer, part: TensorCollection) -> pa.Table:
        """A result's block. Ray joins those of a task under the first one's specs."""
        block = writer.block(part, "map_batches")
        meanings = meanings_of(part, order=True) | classes_of(part)
        check_agree(self._meanings, meanings, "result", "Give all results the same.")
        return block


def _task(fn: Callable[..., Any], step: _Step) -> Callable[..., Iterator[pa.Table]]:
    def task(table: pa.Table, /, *args: Any, **options: Any) -> Iterator[pa.Table]:
        yield from step.run(fn, table, *args, **options)

    return task


def _actor(cls: type, step: _Step) -> type:
    class Actor:
        def __init__(self, /, *args: Any, **options: Any) -> None:
            self.fn = cls(*args, **options)

        def __call__(self, table: pa.Table, /, *args: Any, **options: Any) -> Any:
            yield from step.run(self.fn, table, *args, **options)

    class AsyncActor(Actor):
        async def __call__(
            self, table: pa.Table, /, *args: Any, **options: Any
        ) -> AsyncIterator[pa.Table]:
            td, writer = step.read(table)
            result = self.fn(td, *args, **options)
            if inspect.isawaitable(result):
                yield step.write(writer, await result)
            else:
                async for part in result:
                    yield step.write(writer, part)

    call = inspect.getattr_static(cls, "__call__", None)
    is_async = inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call)
    return AsyncActor if is_async else Actor
