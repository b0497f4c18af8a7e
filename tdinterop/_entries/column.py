"""One view of any leaf: its numbers or objects, the sizes of its rows, its nulls and its spec."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries import nulls
from tdinterop._entries.arrays import from_numpy
from tdinterop._entries.base import ABSENT, Leaf
from tdinterop._entries.codec import to_python
from tdinterop._entries.comparing import compare, is_in
from tdinterop._entries.dense import kind
from tdinterop._entries.described import Described, as_described, describe
from tdinterop._entries.flattening import flat, to_buffers, values_of
from tdinterop._entries.layout import SIZES, make_layout
from tdinterop._entries.objects import NonTensorData, NonTensorStack
from tdinterop._entries.ragged import RaggedTensor
from tdinterop._entries.reading import summary
from tdinterop._entries.spec import Spec, null_of
from tdinterop._entries.subclasses import as_plain, keep_subclass, subclass_of, with_subclass
from tdinterop._entries.unbatched import UnbatchedTensor
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError
from tdinterop._plans.devices import CPU, upload
from tdinterop._plans.dims import NO_BATCH, SizeLike, check_rows, to_size


class Column:
    """An entry of any kind, with its spec and its nulls. `td.column(key)` gives one.

    It shares the entry's memory. Assigning it to a key stores the entry with its spec and nulls.

    It compares by meaning, with the six operators and `isin`: strings, a categorical's labels,
    times given as datetimes, NumPy values or ISO text, decimals, numbers, or another Column. The
    result has a bool for each value, on the container's device, and is false on nulls.

    Args:
        values: The numbers: a tensor or NumPy array whose shape starts with the batch size, or a
            RaggedTensor. With `sizes`, a flat tensor that is cut into ragged rows.
        objects: Instead of `values`, a flat sequence with one Python object for each row.
        sizes: For each row, its size in each of its dims: integers of shape `(*rows, ndim)`.
        batch_size: The dims that count as rows. By default that is the first, or all but the
            last of `sizes`. Objects are arranged in this shape.
        spec: What the values mean.
        valid_rows: A bool for each row, false on nulls. It is copied.
        valid_items: A bool for each number, flat or in the shape of `values`. It is copied.
        follows_rows: False for one tensor, or one object, that is for the whole batch.

    Raises:
        RuntimeError: If the parts do not fit each other.
        ValueError: If both or neither of `values` and `objects` are given.
        TypeError: If `values` is no tensor or array of numbers, or is a masked array.

    Examples:
        >>> valid = [True, False, True]
        >>> tokens = Column(torch.tensor([5, 6, 7]), sizes=[[2], [0], [1]], valid_rows=valid)
        >>> td = TensorDict(tokens=tokens, batch_size=[3])
        >>> td.flip(0).column("tokens").tolist()
        [[7], None, [5, 6]]
    """

    __slots__ = ("__weakref__", "_batch", "_entry", "_family", "_home")

    _entry: Described
    _batch: Size
    _home: torch.device  # The container's device, for a column of objects.
    _family: Any  # The containers whose entry it may show.

    def __init__(
        self,
        values: Tensor | RaggedTensor | np.ndarray | None = None,
        *,
        objects: Sequence[Any] | None = None,
        sizes: Any = None,
        batch_size: SizeLike | None = None,
        spec: Spec | None = None,
        valid_rows: Any = None,
        valid_items: Any = None,
        follows_rows: bool = True,
    ) -> None:
        if (values is None) == (objects is None) or not (sizes is None or follows_rows):
            raise ArgumentError("give either values or objects, and sizes only for rows of values.")
        batch = None if batch_size is None else to_size(batch_size)
        if isinstance(values, np.ma.MaskedArray):
            raise EntryTypeError("give a masked array as values=a.data, valid_items=~a.mask.")
        if isinstance(values, np.ndarray) and values.dtype.kind in "mM" and spec is None:
            times = from_numpy(values)
            values, spec = times.data, times.spec
        if objects is not None:
            data = _from_objects(list(objects), batch, follows_rows)
        else:
            data = _from_values(values, sizes, follows_rows)
        if batch is None:
            own = kind(data)._shape() or NO_BATCH
            batch = own[:1] if isinstance(data, Tensor) else own
        rows = None if valid_rows is None else _to_flags(valid_rows)
        if rows is not None:
            check_rows(rows.shape, batch)
            check_rows(kind(data)._shape() or rows.shape, rows.shape)
        items = None if valid_items is None else _like(data, _to_flags(valid_items))
        self._entry = describe(kind(data)._fit(batch), batch, spec, rows, items)
        self._batch, self._home, self._family = batch, CPU, None

    @classmethod
    def _of(cls, leaf: Leaf, batch: Size, home: torch.device = CPU) -> Column:
        column = object.__new__(cls)
        column._entry, column._batch, column._home = as_described(leaf), batch, home
        column._family = None
        return column

    def _stored(self) -> Leaf:
        entry = self._entry
        return entry if entry.is_masked or entry.spec is not None else entry.data

    @property
    def batch_size(self) -> Size:
        """The batch size of the container that holds the entry."""
        return self._batch

    @property
    def spec(self) -> Spec | None:
        """What the values mean, if the entry has a spec."""
        return self._entry.spec

    @property
    def follows_rows(self) -> bool:
        """False for one tensor or object that is for the whole batch."""
        return not self._entry._whole

    @property
    def is_ragged(self) -> bool:
        """Whether rows may have shapes of their own, though they may happen to be alike."""
        return isinstance(self._entry.data, RaggedTensor)

    @property
    def dtype(self) -> torch.dtype | None:
        """The dtype of the numbers; None for objects."""
        values = values_of(self._entry)
        return None if values is None else values.dtype

    @property
    def device(self) -> torch.device:
        """Where the numbers are. For objects, where the container's are."""
        return nulls.device_of(self._entry, self._home)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """All the entry's dims. It has None for a ragged row's first, and for others that vary."""
        data, buffers = self._entry.data, to_buffers(self._entry)
        if isinstance(data, RaggedTensor):
            return (*data.batch_size, None, *data._even_dims()[1:])
        part = buffers.index if buffers.values is None else buffers.values
        return () if part is None else tuple(part.shape)

    @property
    def data(self) -> Any:
        """The entry as `td.get(key)` gives it, without its spec and nulls."""
        return self._entry._view()

    @property
    def values(self) -> Tensor | None:
        """All the numbers in one dim, row after row; None for objects. It may be a view."""
        return None if self.dtype is None else flat(self._entry)

    @property
    def objects(self) -> list[Any] | None:
        """The objects as a new flat list, with what null rows hold; None for numbers."""
        data = self._entry.data
        if self.dtype is not None:
            return None
        return data._flat() if isinstance(data, NonTensorStack) else [kind(data)._item()]

    @property
    def sizes(self) -> Tensor:
        """Each row's size in each of its dims, as int64 of shape `(*rows, ndim)` on the CPU."""
        buffers = to_buffers(self._entry)
        if buffers.values is not None and buffers.index is not None:
            return buffers.index[..., SIZES:].clone()
        rows = self._batch if self.follows_rows else NO_BATCH
        inner = self.shape[len(rows) :]
        return torch.tensor(inner, dtype=torch.int64, device="cpu").expand(*rows, -1).clone()

    @property
    def valid_rows(self) -> Tensor:
        """A new bool for each row, false where the whole row is null."""
        entry = self._entry
        if entry.rows is None:
            rows = torch.ones(self._batch, dtype=torch.bool, device=self.device)
        else:
            rows = upload(entry.rows, self.device).clone()
        is_scalar = isinstance(entry.data, Tensor) and entry.data.shape == rows.shape
        return self._valid() if is_scalar else rows

    @property
    def valid_items(self) -> Tensor:
        """A new bool for each of `values` or `objects`, false on nulls and in null rows."""
        if self.dtype is not None:
            return flat(self._valid())
        if not self.follows_rows:
            return torch.ones(1, dtype=torch.bool, device=self.device)
        rows = nulls.fit_rows(self.valid_rows, Size(self.shape))  # type: ignore[arg-type]
        assert rows is not None
        return rows.reshape(-1)

    @property
    def has_nulls(self) -> bool:
        """Whether a mask, a code or a time says that anything is null."""
        entry, null = self._entry, null_of(self.spec)
        if nulls.has_null(entry.rows) or nulls.has_null(entry.items):
            return True
        return null is not None and bool((flat(entry) == null).any())

    @property
    def has_null_items(self) -> bool:
        """Whether anything is null that `valid_rows` does not show."""
        entry = self._entry
        if (entry.items is None and null_of(self.spec) is None) or self.dtype is None:
            return False
        by_rows = nulls.valid_items(
            entry.data, None, self.valid_rows if self.follows_rows else None, None
        )
        return not torch.equal(flat(by_rows), self.valid_items)

    def _valid(self) -> Any:
        """For each number, in the entry's own kind and shape, whether it is valid."""
        entry = self._entry
        return nulls.valid_items(entry.data, entry.spec, entry.rows, entry.items)

    def rows(self) -> list[Tensor]:
        """A view of each row's numbers, with its tensor subclass, as a flat list.

        Raises:
            TypeError: If the entry holds objects, or is for the whole batch.

        Examples:
            >>> TensorDict(ids=[[1, 2], [3]], batch_size=[2]).column("ids").rows()
            [tensor([1, 2]), tensor([3])]
        """
        data = self._entry.data
        if isinstance(data, RaggedTensor):
            return data._rows()
        if not isinstance(data, Tensor):
            raise EntryTypeError(f"{data._label} has no rows of numbers. Use tolist().")
        block = as_plain(data).reshape((self._batch.numel(), *data.shape[len(self._batch) :]))
        return [with_subclass(row, subclass_of(data)) for row in block.unbind()]

    def tolist(self) -> Any:
        """Nested lists of Python values: labels, datetimes, Decimals, and None for nulls.

        Examples:
            >>> pets = Spec("categorical", labels=["cat", "dog"])
            >>> Column(torch.tensor([1, -1, 0]), spec=pets).tolist()
            ['dog', None, 'cat']
        """
        entry, spec = self._entry, self.spec
        if self.dtype is None:
            values = entry._item()
        else:
            values = _to_lists(entry.data)
            if entry.items is not None:
                values = mask_lists(values, _to_lists(entry.items))
            if spec is not None and spec.logical is not None:
                values = _decode(values, spec, {None: None, null_of(spec): None})
        is_masked = entry.rows is not None and values is not None
        return mask_lists(values, entry.rows.tolist()) if is_masked else values  # type: ignore[union-attr]

    def replace(self, values: Any = None, *, spec: Spec | None = ABSENT) -> Column:
        """A column with other numbers or another spec, and the same rows and nulls.

        Args:
            values: As many numbers as before, flat or in the entry's own shape.
            spec: The new spec, or None for none.

        Raises:
            RuntimeError: If the count of numbers differs, or they do not fit the spec.
            TypeError: If numbers are given for a column of objects.

        Examples:
            >>> age = Column(torch.tensor([30, 0]), valid_rows=[True, False])
            >>> age.replace(age.values + 1).tolist()
            [31, None]
        """
        entry = self._entry
        if values is not None:
            if self.dtype is None:
                raise EntryTypeError(
                    "a column of objects has no numbers to replace. Make a new one: "
                    "Column(objects=[...])."
                )
            if isinstance(values, np.ndarray):
                values = from_numpy(values)
            entry = entry.with_own_masks()
            entry.data = _like(entry.data, values, keep_type=True)
        spec = entry.spec if spec is ABSENT else spec
        result = describe(entry.data, self._batch, spec, entry.rows, entry.items)
        result = result if result.data is entry.data else result.with_own_masks()
        return self._of(result, self._batch, self._home)

    def isin(self, values: Iterable[Any] | Column) -> Any:
        """Where the entry equals one of some values, each of which is read as by `==`.

        Args:
            values: Strings, labels, times, decimals or numbers. Nulls among them match nothing.

        Raises:
            TypeError: If `values` is one string, or a value is of a type that no row could equal.
            RuntimeError: If a label is unknown.

        Examples:
            >>> Column(objects=["train", "test", None]).isin(["train", "dev"])
            tensor([ True, False, False])
        """
        given = values.tolist() if isinstance(values, Column) else values
        return is_in(self._entry, self._batch, self.device, given)

    def _compare(self, op: Any, other: object) -> Any:
        if isinstance(other, Column):
            other = other._entry
        return compare(self._entry, self._batch, self.device, op, other)

    def __eq__(self, other: object) -> Any:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> Any:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> Any:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> Any:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> Any:
        return self._compare(operator.ge, other)

    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # So that NumPy's scalars leave a comparison to us.

    def __bool__(self) -> NoReturn:
        raise BatchError("a Column has no truth value. Compare it, or use len() or `is None`.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise EntryTypeError("an array would lose a Column's nulls. Use tolist() or values.")

    def __len__(self) -> int:
        if not self._batch:
            raise EntryTypeError("a column with no batch dims has no rows to count.")
        return self._batch[0]

    def __repr__(self) -> str:
        text = summary(self._entry, len(self._batch))
        return f"Column({text}, batch_size={list(self._batch)})"


def mask_lists(values: Any, valid: Any) -> Any:
    """Nested lists with None where nested lists of bools are false."""
    if isinstance(valid, list):
        return [mask_lists(*pair) for pair in zip(values, valid, strict=True)]
    return values if valid else None


def _to_lists(data: Leaf) -> Any:
    if isinstance(data, RaggedTensor):
        return data.tolist()
    return kind(data)._item().tolist()


def _decode(value: Any, spec: Spec, known: dict[Any, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(part, spec, known) for part in value]
    if value not in known:
        known[value] = to_python(spec, value)
    return known[value]


def _from_objects(objects: list[Any], batch: Size | None, follows_rows: bool) -> Leaf:
    shape = NO_BATCH if not follows_rows else Size([len(objects)]) if batch is None else batch
    if len(objects) != shape.numel():
        raise BatchError(f"expected {shape.numel()} objects, got {len(objects)}.")
    return NonTensorStack._of(objects, shape) if follows_rows else NonTensorData(objects[0])


def _from_values(values: Any, sizes: Any, follows_rows: bool) -> Leaf:
    values = from_numpy(values) if isinstance(values, np.ndarray) else values
    if isinstance(values, RaggedTensor) and sizes is None and follows_rows:
        return values
    if not isinstance(values, Tensor) or values.is_nested:
        raise EntryTypeError(
            f"expected a tensor or an array of numbers as values, got {type(values).__name__}. "
            "Give Python objects as objects=."
        )
    if sizes is None:
        return values if follows_rows else UnbatchedTensor(values)
    table = _to_tensor(sizes).to(CPU)
    if table.is_floating_point() or table.ndim < 2 or not table.shape[-1] or (table < 0).any():
        raise BatchError(
            f"expected sizes of 0 or more in the shape (rows, ndim), got {table.dtype} of "
            f"{list(table.shape)}. For lengths, give lengths[:, None]."
        )
    total = table.double().prod(-1).sum()  # In floats, so that no product wraps around.
    if total != values.numel():
        raise BatchError(f"expected {total:.0f} values for these sizes, got {values.numel()}.")
    buffer = as_plain(values).reshape(-1).contiguous()
    return RaggedTensor._of(buffer, make_layout(table.long()), (subclass_of(values),))


def _to_tensor(value: Any) -> Tensor:
    if isinstance(value, RaggedTensor):
        return value._values()
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _to_flags(mask: Any) -> Tensor:
    """A mask in memory of its own."""
    flags = _to_tensor(mask)
    if flags.dtype != torch.bool and flags.numel():
        raise BatchError(f"expected a mask of bools, got {flags.dtype}.")
    return flags.to(torch.bool, memory_format=torch.contiguous_format, copy=True)


def _like(data: Leaf, numbers: Tensor | RaggedTensor, *, keep_type: bool = False) -> Leaf:
    """Numbers, flat or shaped already, in the kind and shape of `data`."""
    numbers, count = _to_tensor(numbers), flat(data).shape[0]
    old = values_of(data)
    assert old is not None
    is_ragged = isinstance(data, RaggedTensor)
    if numbers.numel() != count or not (is_ragged or numbers.shape in ((count,), old.shape)):
        raise BatchError(
            f"expected {count} numbers, flat or in the entry's shape, got {list(numbers.shape)}."
        )
    if isinstance(data, RaggedTensor):
        numbers = as_plain(numbers).reshape(-1).contiguous()
        return (
            data._with_values(numbers)
            if keep_type
            else data._of(numbers, make_layout(data._sizes()))
        )
    shaped = numbers if numbers.shape == old.shape else as_plain(numbers).reshape(old.shape)
    shaped = keep_subclass(shaped, old) if keep_type else shaped
    return data._like(shaped) if isinstance(data, UnbatchedTensor) else shaped
