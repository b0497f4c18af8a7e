"""`torch.vmap` that knows which batch dim it takes from a container."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Entry
from tdinterop._entries.dense import kind
from tdinterop._entries.described import as_described
from tdinterop._entries.flattening import values_of
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, add_key_path
from tdinterop._plans.dims import carry_names, find_dim, merge_names
from tdinterop._plans.ops import CLONE, RowOp, ValueOp
from tdinterop._plans.shapes import plan_movedim
from tdinterop._torch_private import (
    broadcast_to_leaves,
    depends_on_vmap,
    tree_flatten,
    tree_unflatten,
)
from tdinterop._tree.node import Node, attach, leaves
from tdinterop._tree.rows import map_rows
from tdinterop._tree.sizing import rename_dims


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """`torch.vmap`, with the right batch sizes and names inside and outside the function.

    A container's whole-batch entries pass through unmapped. Its strings and ragged rows cannot be
    read inside, and come out with their rows if the function returns them.

    Args:
        func: Takes and returns tensors and containers, in any nesting. Keywords are not mapped.
        in_dims: The dim to map, for all arguments or for each; None leaves one whole. A container
            takes one batch dim, or its name.
        out_dims: Where that dim goes in the results. A container takes one batch dim.
        randomness: What random calls inside do: "error", "same" in every row, or "different".
        chunk_size: Map so many rows at a time, to save memory. By default all go at once.

    Raises:
        ValueError: When called, if the dims do not match the arguments or results, or the mapped
            sizes differ.
        IndexError: When called, if a container's dim is out of range.
        TypeError: When called, if `func` reads strings or ragged rows.

    Examples:
        >>> td = TensorDict(x=[[1, 2], [3, 4]], name=["a", "b"], batch_size=[2])
        >>> vmap(lambda row: row.set("x", row["x"].dot(row["x"])))(td).decode()
        [{'x': 5, 'name': 'a'}, {'x': 25, 'name': 'b'}]
    """

    @functools.wraps(func)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        given, structure, dims = _flatten(args, in_dims, "in_dims")
        sent, sent_dims, name = _take_apart(given, dims)
        size = _common_size(sent, sent_dims)
        returned: list[Any] = []  # It also tells this call from those around it.

        def on_tensors(*tensors: Tensor) -> list[Tensor]:
            inner, rest = [], iter(tensors)
            for value, dim in zip(given, dims, strict=True):
                if dim is not None:
                    inner_value = next(rest)
                    is_node = isinstance(value, Node)
                    value = _enter(value, dim, rest, returned) if is_node else inner_value
                inner.append(value)
            result = func(*tree_unflatten(inner, structure), **kwargs)
            values, out_structure, places = _flatten(result, out_dims, "out_dims")
            found = [tensors[0].new_empty(0)]  # torch needs one result that it can map.
            shells = [_result(*pair, found, returned) for pair in zip(values, places, strict=True)]
            returned[:] = shells, out_structure, places
            return found

        run = torch.vmap(on_tensors, tuple(sent_dims), 0, randomness, chunk_size=chunk_size)
        rest = iter(run(*sent)[1:])
        outer = []
        for value, dim in zip(returned[0], returned[2], strict=True):
            if dim is not None and isinstance(value, Node):
                value = _leave(value, dim, size, name, rest, returned)
            elif dim is not None:
                value = next(rest).movedim(0, dim)
            outer.append(value)
        return tree_unflatten(outer, returned[1])

    return mapped


class _HiddenRows(Entry):
    """Stands in for strings or ragged rows while the function runs."""

    __slots__ = ("call", "dim", "entry", "inside", "outside")
    _name = "unmapped"
    _label = "strings or ragged rows inside vmap"

    def __init__(self, entry: Any, dim: int, outside: Size, call: object) -> None:
        self.entry, self.dim, self.outside, self.call = entry, dim, outside, call
        self.inside = outside[:dim] + outside[dim + 1 :]

    @property
    def _numeric(self) -> bool:  # type: ignore[override]
        return kind(self.entry)._numeric

    def _view(self) -> Any:
        raise self._undefined("reading")

    def _shape(self) -> Size:
        return self.inside

    def _map_values(self, op: ValueOp, operands: Sequence[Any]) -> Any:
        if (self._numeric and op is not CLONE) or op.on_objects or op.batch is not None:
            raise self._undefined("maths")
        return self

    def _reduce(self, op: Any, batch: Size) -> Any:
        return super()._reduce(op, batch) if self._numeric or op.keeps_rows else None

    def _to_buffers(self) -> Buffers:
        return Buffers(_HiddenRows, None, torch.empty(self.inside, device="meta"), None, self)

    def repeated(self, op: RowOp) -> _HiddenRows:
        """With the dim that an inner vmap, which did not map this, puts in front."""
        outside = op.batch + self.outside
        return _HiddenRows(
            kind(self.entry)._map_rows(op, outside), self.dim + 1, outside, self.call
        )

    def restored(self, batch: Size) -> Any:
        """The entry with the mapped dim first, for a container of size `batch`."""
        if batch != (self.outside[self.dim], *self.inside):
            raise self._undefined("changing the batch size")
        if isinstance(self.entry, _HiddenRows) and not self.dim:
            return self.entry
        return kind(self.entry)._map_rows(plan_movedim(self.outside, [self.dim], [0]), batch)


def _flatten(tree: Any, dims: Any, argument: str) -> tuple[list[Any], Any, list[Any]]:
    """The leaves, of which a container is one, their structure, and the dim for each."""
    values, structure = tree_flatten(tree, is_leaf=lambda value: isinstance(value, (Node, Entry)))
    single = structure.is_leaf() and isinstance(dims, tuple) and len(dims) == 1
    flat = list(dims) if single else broadcast_to_leaves(dims, structure)
    if flat is None:
        raise ArgumentError(
            f"expected {argument} that match the structure {structure}, got {dims!r}. "
            "A container takes one dim, or None."
        )
    for value, dim in zip(values, flat, strict=True):
        by_name = isinstance(dim, str) and isinstance(value, Node) and argument == "in_dims"
        by_number = isinstance(dim, int) and isinstance(value, (Tensor, Node))
        if not (dim is None or by_name or by_number):
            raise EntryTypeError(
                f"cannot map dim {dim!r} of a {type(value).__name__}. Give None in {argument}."
            )
    return values, structure, flat


def _take_apart(given: list[Any], dims: list[Any]) -> tuple[list[Tensor], list[int], str | None]:
    """The tensors to map, the dim of each, and that dim's name. Names in `dims` become numbers."""
    sent: list[Tensor] = []
    sent_dims, names = [], None
    for number, (value, dim) in enumerate(zip(given, dims, strict=True)):
        if dim is None:
            continue
        own = [value]
        if isinstance(value, Node):
            dim = dims[number] = find_dim(dim, len(value._batch_size), value._names)
            names = merge_names(carry_names(value._names, [dim], len(value._batch_size)), names, 1)
            # The first stands for the batch size, since there may be no other.
            own = [torch.empty(()).expand(value._batch_size)]
            _hollow(value, own)
        sent += own
        sent_dims += [dim] * len(own)
    return sent, sent_dims, None if names is None else names[0]


def _common_size(sent: list[Tensor], dims: list[int]) -> int:
    if not sent:
        raise ArgumentError("expected at least one tensor or container to map over.")
    return sent[0].shape[find_dim(dims[0], sent[0].ndim)]  # torch checks the others.


def _can_vmap(entry: Any) -> bool:
    """Whether an entry's rows are in dense tensors, or it has none."""
    return isinstance(as_described(entry).data, Tensor) or kind(entry)._whole


def _rebuilt(node: Node, op: RowOp, other: Callable[[Any, Size, Size], Any]) -> Node:
    """`map_rows`, but `other` gets what is not mappable, with the batch size before and after."""
    out = map_rows(node._like({}), op)
    for key, entry in node._entries.items():
        try:
            if isinstance(entry, Node):
                entry = _rebuilt(entry, op, other)
            elif _can_vmap(entry):
                entry = kind(entry)._map_rows(op, out._batch_size)
            else:
                entry = other(entry, node._batch_size, out._batch_size)
        except Exception as error:
            add_key_path(error, key)
            raise
        attach(out, key, entry)
    return out


def _hollow(node: Node, found: list[Tensor]) -> Node:
    """A copy with stand-ins for the dense tensors with rows, which are added to `found`."""

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return torch.empty(tensor.shape, device="meta")

    return _rebuilt(node, RowOp(collect, 0, Size(), (), True), lambda entry, *_: entry)


def _enter(node: Node, dim: int, tensors: Iterator[Tensor], call: object) -> Node:
    batch = node._batch_size
    op = RowOp(lambda _: next(tensors), dim + 1, batch[:dim], range(dim), True)
    return _rebuilt(node, op, lambda entry, before, _: _HiddenRows(entry, dim, before, call))


def _result(value: Any, dim: int | None, found: list[Tensor], call: object) -> Any:
    """A result without the tensors that get the mapped dim back. No other may depend on it."""
    if not isinstance(value, Node):
        if dim is None and isinstance(value, Tensor) and depends_on_vmap(value):
            raise ArgumentError("a result with out_dims=None cannot depend on a mapped input.")
        found += [] if dim is None else [value]
        return value
    for path, entry in leaves(value):
        stays = dim is None or not isinstance(as_described(entry).data, Tensor)
        if stays and (
            ((values := values_of(entry)) is not None and depends_on_vmap(values))
            or (dim is None and isinstance(entry, _HiddenRows) and entry.call is call)
        ):
            raise BatchError(
                "depends on a mapped input, so it must be a plain tensor with an out_dim.", path
            )
    return value if dim is None else _hollow(value, found)


def _leave(
    node: Node, dim: int, size: int, name: str | None, tensors: Iterator[Tensor], call: object
) -> Node:
    repeat = RowOp(lambda t: t.expand(size, *t.shape).clone(), 0, Size([size]), [None], False)

    def other(entry: Any, before: Size, after: Size) -> Any:
        if isinstance(entry, _HiddenRows):
            return entry.restored(after) if entry.call is call else entry.repeated(repeat)
        return kind(entry)._map_rows(repeat, after)

    out = _rebuilt(node, RowOp(lambda _: next(tensors), 0, Size([size]), [None], True), other)
    rank = len(out._batch_size)
    if name is not None and name not in (out._names or ()):
        rename_dims(out, (name, *(out._names or [None] * rank)[1:]))
    dim = find_dim(dim, rank)
    return map_rows(out, plan_movedim(out._batch_size, [0], [dim])) if dim else out
