"""The user's own functions, and filling."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tdinterop._entries.casts import scalar_like
from tdinterop._entries.convert import is_mapping
from tdinterop._entries.dense import kind
from tdinterop._errors import ArgumentError, EntryTypeError, require_path
from tdinterop._keys import Key, Path, to_key
from tdinterop._methods.combine import Operand, combine, combine_
from tdinterop._methods.placement import PlacementMethods
from tdinterop._methods.structure import StructureMethods
from tdinterop._plans.devices import upload
from tdinterop._plans.dims import SizeLike, to_ints, to_size
from tdinterop._plans.indexing import to_mask, whole_region
from tdinterop._plans.joins import plan_where
from tdinterop._plans.ops import ValueOp, all_valid
from tdinterop._plans.shapes import plan_blank
from tdinterop._tree.family import relate
from tdinterop._tree.insert import remove
from tdinterop._tree.joining import join_nodes
from tdinterop._tree.node import N, Node, find, home_of, walk
from tdinterop._tree.rows import map_rows
from tdinterop._tree.values import broadcast, map_values, to_operand
from tdinterop._tree.write import write, write_values

# Rows that are filled are no longer null.
_FILLING = {
    "rows_only": True,
    "on_valid": lambda valid, mask, *_: valid | upload(mask, valid.device),
}


class ApplyMethods(StructureMethods, PlacementMethods):
    """Python objects are left as they are, except where whole rows are chosen."""

    __slots__ = ()

    def apply(
        self,
        fn: Callable[..., Any],
        *others: Node,
        batch_size: SizeLike | None = None,
        inplace: bool = False,
        filter_empty: bool = False,
    ) -> Self:
        """Call `fn` on each tensor, and on those that `others` have under the same key.

        Args:
            fn: It must leave the rows where they are, since strings would not follow. It gets each
                ragged row as a batch of one. An entry for which it returns None is left out.
            *others: Containers with the same keys, whose tensors are the next arguments.
            batch_size: That of the results, if `fn` changes it.
            inplace: Write the results into the entries, as `apply_` does.
            filter_empty: Also leave out a nested container that has nothing left.

        Raises:
            RuntimeError: If a result does not start with the batch size, or per-row objects would
                have to follow a new one.
            KeyError: If one of `others` has other keys.
            TypeError: If one of `others` is no container.
            ValueError: If the batch size would change in place.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2])
            >>> td.apply(lambda x: x.cumsum(-1)).decode()
            [{'ids': [1, 3], 'text': 'a b'}, {'ids': [3], 'text': 'c'}]
        """
        op = ValueOp(fn, elementwise=False)
        return _apply(self, op, others, batch_size, inplace, filter_empty)

    def apply_(self, fn: Callable[..., Any], *others: Node) -> Self:
        """Like `apply`, but the results are written into the entries.

        Args:
            fn: As for `apply`. An entry for which it returns None stays as it is.
            *others: Containers with the same keys, whose tensors are the next arguments.

        Raises:
            RuntimeError: If a result does not fit its entry's shape or dtype.
            KeyError: If one of `others` has other keys.

        Examples:
            >>> td = TensorDict(x=[1, 2, 3], batch_size=[3])
            >>> _ = td[1:].apply_(torch.neg)
            >>> td["x"]
            tensor([ 1, -2, -3])
        """
        return _apply(self, ValueOp(fn, elementwise=False), others, None, True)

    def named_apply(
        self,
        fn: Callable[..., Any],
        *others: Node,
        nested_keys: bool = False,
        batch_size: SizeLike | None = None,
        inplace: bool = False,
        filter_empty: bool = False,
    ) -> Self:
        """Like `apply`, but `fn` first gets the entry's name.

        Args:
            fn: Takes the name and the tensors. An entry for which it returns None is left out.
            *others: Containers with the same keys, whose tensors are the next arguments.
            nested_keys: Give `fn` the whole key of a nested entry, as a tuple.
            batch_size: That of the results, if `fn` changes it.
            inplace: Write the results into the entries.
            filter_empty: Also leave out a nested container that has nothing left.

        Raises:
            RuntimeError: If a result does not start with the batch size.
            KeyError: If one of `others` has other keys.

        Examples:
            >>> td = TensorDict(x=[1, 2], y=[3, 4], batch_size=[2])
            >>> td.named_apply(lambda name, t: t * 10 if name == "x" else t).decode()
            [{'x': 10, 'y': 3}, {'x': 20, 'y': 4}]
        """

        def named(path: Path, *tensors: Tensor) -> Any:
            return fn(to_key(path) if nested_keys else path[-1], *tensors)

        op = ValueOp(named, elementwise=False, named=True)
        return _apply(self, op, others, batch_size, inplace, filter_empty)

    def where(self, condition: Tensor, other: Operand) -> Self:
        """These rows where `condition` holds, else those of a container, or a number.

        Args:
            condition: Bools that broadcast to the batch size.
            other: A container with the same keys, whose strings, ragged rows and nulls come along.
                Or a number, which leaves Python objects as they are.

        Raises:
            RuntimeError: If the condition or the rows do not fit, or a dtype cannot hold the
                number.
            KeyError: If the keys differ.

        Examples:
            >>> old = TensorDict(x=[1, 2], name=["a", "b"], batch_size=[2])
            >>> new = TensorDict(x=[8, 9], name=["y", "z"], batch_size=[2])
            >>> old.where(torch.tensor([True, False]), new).decode()
            [{'x': 1, 'name': 'a'}, {'x': 9, 'name': 'z'}]
        """
        return _where(self, condition, other)

    def where_(self, condition: Tensor, other: Operand) -> Self:
        """`where` in place. See `where` for an example.

        Args:
            condition: Bools that broadcast to the batch size. Rows where it holds are kept.
            other: A container with the same keys, or a number.

        Raises:
            RuntimeError: If the condition or the rows do not fit, or a dtype cannot hold a value.
            KeyError: If the keys differ.
        """
        if not is_mapping(other):
            mask = ~_row_mask(self, condition)
            return combine_(self, _fill_where, mask, other, **_FILLING)
        write(self, whole_region(self._batch_size), _where(self, condition, other), create=False)
        return self

    def masked_fill(self, mask: Tensor, value: complex | Tensor) -> Self:
        """Put a number in the rows where `mask` holds. Those rows are then no longer null.

        Args:
            mask: Bools that broadcast to the batch size.
            value: A number, or a tensor with one number a row.

        Raises:
            RuntimeError: If the mask does not fit, or a dtype cannot hold the value.

        Examples:
            >>> td = TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2])
            >>> td.masked_fill(torch.tensor([True, False]), 0).decode()
            [{'ids': [0, 0], 'text': 'a b'}, {'ids': [3], 'text': 'c'}]
        """
        return combine(self, _fill_where, _row_mask(self, mask), value, **_FILLING)

    def masked_fill_(self, mask: Tensor, value: complex | Tensor) -> Self:
        """`masked_fill` in place. See `masked_fill` for an example.

        Args:
            mask: Bools that broadcast to the batch size.
            value: A number, or a tensor with one number a row.

        Raises:
            RuntimeError: If the mask does not fit, or a dtype cannot hold the value.
        """
        return combine_(self, _fill_where, _row_mask(self, mask), value, **_FILLING)

    def zero_(self) -> Self:
        """Set every number to zero, nulls too. Python objects, codes and times stay.

        Examples:
            >>> TensorDict(ids=[[1, 2], [3]], text=["a b", "c"], batch_size=[2]).zero_().decode()
            [{'ids': [0, 0], 'text': 'a b'}, {'ids': [0], 'text': 'c'}]
        """
        write_values(self, ValueOp(lambda t: t.new_zeros(()).expand(t.shape), on_valid=all_valid))
        return self

    def fill_(self, key: Key, value: complex | Tensor) -> Self:
        """Set every number under one key to `value`.

        Args:
            key: That of a leaf, or of a nested container to fill all its numbers.
            value: A number that the dtype can hold.

        Raises:
            KeyError: If the key is missing.
            TypeError: If the entry holds Python objects, codes or times.
            RuntimeError: If a dtype cannot hold the value.

        Examples:
            >>> td = TensorDict(labels=[[1, 2], [3]], batch_size=[2])
            >>> td.fill_("labels", -100)["labels"].tolist()
            [[-100, -100], [-100]]
        """
        entry = find(self, require_path(key))
        if not isinstance(entry, Node) and not kind(entry)._numeric:
            raise EntryTypeError(
                "holds no numbers to fill. For objects, labels and times, use set_(key, values) "
                "with a value for each row.",
                require_path(key),
            )
        op = ValueOp(lambda t: scalar_like(value, t).expand(t.shape), on_valid=all_valid)
        write_values(StructureMethods.select(self, key), op)
        return self

    def new_zeros(
        self,
        *size: SizeLike,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> Self:
        """Room for rows like these: zeros, empty ragged rows and None. Whole-batch entries stay.

        Args:
            *size: The new batch size, as ints or as one sequence.
            dtype: For every numeric entry. By default each keeps its own.
            device: By default that of these rows.

        Raises:
            ValueError: If a size is negative.

        Examples:
            >>> td = TensorDict(x=[7, 8], ids=[[1, 2], [3]], text=["a", "b"], batch_size=[2])
            >>> buffer = td.new_zeros(100)
            >>> buffer[0] = td[1]
            >>> buffer[:2].decode()
            [{'x': 8, 'ids': [3], 'text': 'b'}, {'x': 0, 'ids': [], 'text': None}]
        """
        out = map_rows(self, plan_blank(self._batch_size, to_size(to_ints(size))))
        return PlacementMethods.to(out, device=device, dtype=dtype)


def _apply(
    node: N,
    op: ValueOp,
    others: tuple[Any, ...],
    batch_size: SizeLike | None,
    inplace: bool,
    filter_empty: bool = False,
) -> N:
    operands = others and [to_operand(node, other) for other in others]
    if operands and not all(isinstance(operand, Node) for operand in operands):
        raise EntryTypeError("expected containers after the function. Bind other values in it.")
    if batch_size is not None and to_size(batch_size) != node._batch_size:
        op.batch = to_size(batch_size)
    if not inplace:
        out = map_values(node, op, operands)
        relate(node, (out,))  # The function may have given views.
        for path, entry in list(walk(out)) if filter_empty else ():
            if isinstance(entry, Node) and not entry._entries:
                remove(out, path)
        return out
    if op.batch is not None:
        raise ArgumentError("a function applied in place cannot change the batch size.")
    write_values(node, op, operands)
    return node


def _row_mask(node: Node, mask: object) -> Tensor:
    """A bool for each row. One from the CPU is sent to the device once, not once a key."""
    flags = to_mask(mask, node._batch_size)
    return upload(flags, home_of(node)) if flags.is_cpu else flags


def _where(node: N, condition: Tensor, other: Any) -> N:
    if not is_mapping(other):
        return combine(node, _fill_where, ~_row_mask(node, condition), other, **_FILLING)
    second = broadcast(to_operand(node, other), node._batch_size, node)
    return join_nodes([node, second], plan_where(to_mask(condition, node._batch_size)))


def _fill_where(tensor: Tensor, mask: Tensor, value: complex | Tensor) -> Tensor:
    fill = scalar_like(value, tensor)
    return torch.where(upload(mask, tensor.device), fill, tensor)
