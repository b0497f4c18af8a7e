"""One tensor for each row, of any shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._disguises.fields import is_asked_for_a_batch_size
from tdinterop._entries.base import describe_tensor, nest, unnest
from tdinterop._entries.layout import SIZES, START, compress, make_layout, positions
from tdinterop._entries.ragged.elementwise import elementwise, is_elementwise
from tdinterop._entries.ragged.entry import RaggedEntry
from tdinterop._entries.ragged.indexing import RaggedIndexing
from tdinterop._entries.ragged.joins import cat_ragged
from tdinterop._entries.ragged.maths import RaggedMaths
from tdinterop._entries.ragged.nested import offsets_of, to_jagged
from tdinterop._entries.ragged.reductions import RaggedReductions
from tdinterop._entries.ragged.segments import count_runs
from tdinterop._entries.subclasses import as_plain, subclass_of
from tdinterop._errors import ArgumentError, BatchError, BatchIndexError, EntryTypeError
from tdinterop._plans.dims import SizeLike, find_dim, to_size
from tdinterop._plans.shapes import plan_unbind

_PAD = "For one tensor, call padded() or values(), or collate with Collator(pad={key: 0})."
_MAP = "map_values() calls a function or a module on all the items."
_METHODS = frozenset(
    {"sum", "mean", "amax", "amin", "any", "all", "logsumexp", "softmax", "log_softmax", "cumsum"}
    | {"narrow", "clone", "detach", "clamp", "masked_fill", "numel"}
)


class RaggedTensor(RaggedMaths, RaggedReductions, RaggedIndexing):
    """One tensor for each row. Rows have the same dtype and number of dims, and any sizes.

    It behaves as its padded tensor would on the real items, with dims counted as there: it has
    the operators, torch's element-wise functions, reductions, and slices within rows.

    Make one with `from_list`, `from_values` or `from_padded`. The class itself cannot be called.

    Examples:
        >>> ids = RaggedTensor.from_list([torch.tensor([1, 2, 3]), torch.tensor([4, 5])])
        >>> (ids[:, 1:] * 10).sum(1)
        tensor([50, 50])
    """

    __slots__ = ()

    def __init__(self) -> None:
        raise EntryTypeError("make a RaggedTensor with RaggedTensor.from_list(rows).")

    @staticmethod
    def from_list(rows: Sequence[Any], batch_size: SizeLike | None = None) -> RaggedTensor:
        """Copy a list of tensors, one for each row.

        Args:
            rows: Tensors with the same number of dims, at least one. Their dtypes are united.
            batch_size: For several batch dims, the lengths of the nested lists in `rows`.

        Raises:
            TypeError: If a row is no tensor.
            RuntimeError: If the rows' numbers of dims differ, or the lists are not `batch_size`.

        Examples:
            >>> RaggedTensor.from_list([torch.ones(2, 4), torch.ones(5, 4)])
            RaggedTensor(batch_size=[2], rows=f32[*, 4])
        """
        batch = Size([len(rows)]) if batch_size is None else to_size(batch_size)
        return RaggedTensor._from_rows(unnest(list(rows), batch), batch)

    @staticmethod
    def from_values(values: Tensor, lengths: Tensor) -> RaggedTensor:
        """Cut `values` along dim 0 into rows of the given lengths, sharing them if it can.

        Args:
            values: The items of all rows, one after another.
            lengths: A tensor of int32 or int64, whose shape is the batch size. To read one on a
                device, this waits for it.

        Raises:
            RuntimeError: If a length is negative, or they do not add up to `len(values)`.
            ValueError: If the lengths have another dtype, or either has no dims.

        Examples:
            >>> RaggedTensor.from_values(torch.arange(5), torch.tensor([3, 0, 2])).tolist()
            [[0, 1, 2], [], [3, 4]]
        """
        lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths, device="cpu")
        if lengths.dtype not in (torch.int32, torch.int64) or not (lengths.ndim and values.ndim):
            raise ArgumentError("expected integer lengths and values, each with at least one dim.")
        counts = lengths.to("cpu", torch.int64)
        if int(counts.sum()) != len(values) or (counts.numel() and int(counts.min()) < 0):
            raise BatchError(
                f"expected lengths of 0 or more that add up to {len(values)}, got {counts.sum()}."
            )
        sizes = counts.new_tensor(values.shape).repeat(*counts.shape, 1)
        sizes[..., 0] = counts
        flat = as_plain(values).reshape(-1).contiguous()
        return RaggedTensor._of(
            flat, make_layout(sizes), (subclass_of(values),), 0, values.shape[1:]
        )

    @staticmethod
    def from_padded(padded: Tensor, mask: Tensor) -> RaggedTensor:
        """Copy the real items of a padded tensor, on whichever side they are.

        Args:
            padded: Its shape starts with that of the mask.
            mask: True, or 1, on the real items. Its last dim becomes the ragged one. To read a
                mask on a device, this waits for it.

        Raises:
            RuntimeError: If the mask does not fit, or holds numbers other than 0 and 1.
            TypeError: If either is no tensor.

        Examples:
            >>> ids = torch.tensor([[0, 7, 8], [0, 0, 9]])
            >>> RaggedTensor.from_padded(ids, ids != 0).tolist()
            [[7, 8], [9]]
        """
        if not (isinstance(padded, Tensor) and isinstance(mask, Tensor)):
            raise EntryTypeError("expected a padded tensor, and a tensor as its mask.")
        if mask.ndim < 2 or padded.shape[: mask.ndim] != mask.shape:
            raise BatchError(
                f"expected a mask of two dims or more that the shape {list(padded.shape)} starts "
                f"with, got {list(mask.shape)}."
            )
        given = as_plain(mask).cpu()
        flags = given.bool()
        if given.dtype != torch.bool and not torch.equal(flags.to(given.dtype), given):
            raise BatchError("expected a mask of bools, or of zeros and ones, got other numbers.")
        flags, widths = flags.reshape(-1), np.full(mask.shape[:-1].numel(), mask.shape[-1])
        items = compress(as_plain(padded).flatten(0, mask.ndim - 1), flags)
        lengths = count_runs(flags, widths)
        return RaggedTensor._from_items(items, lengths, mask.shape[:-1])

    def values(self) -> Tensor:
        """The rows joined along their first dim, the reverse of `from_values`. It may be a view.

        Raises:
            RuntimeError: If the rows differ in another dim too.

        Examples:
            >>> RaggedTensor.from_list([torch.tensor([1, 2]), torch.tensor([3])]).values()
            tensor([1, 2, 3])
        """
        return self._items()

    def map_values(self, fn: Callable[..., Tensor], *others: RaggedTensor) -> RaggedTensor:
        """Call a function once, on the items of all rows, and cut its result into the same rows.

        Args:
            fn: Takes `values()`, and returns a tensor with one item for each. A module will do.
            *others: Rows of the same lengths, whose `values()` are the next arguments.

        Raises:
            RuntimeError: If the lengths or the result's count of items differ, or the rows differ
                in more than their first dim.
            TypeError: If one of `others` is no RaggedTensor.

        Examples:
            >>> ids = RaggedTensor.from_list([torch.tensor([1, 2]), torch.tensor([0])])
            >>> ids.map_values(torch.nn.Embedding(3, 8))
            RaggedTensor(batch_size=[2], rows=f32[*, 8])
        """
        for other in others:
            if not isinstance(other, RaggedTensor):
                raise EntryTypeError(f"expected ragged rows after fn, got {type(other).__name__}.")
            self._check_lengths(other)
        items = self._items()
        result = fn(items, *[other._items() for other in others])
        if not isinstance(result, Tensor) or result.shape[:1] != items.shape[:1]:
            came = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise BatchError(f"expected a tensor with {len(items)} items from fn, got {came}.")
        return self._with_items(result)

    def offsets(self) -> Tensor:
        """Where each row starts in `values()`, and where the last ends, on the rows' device.

        Examples:
            >>> RaggedTensor.from_values(torch.ones(3), torch.tensor([2, 1])).offsets()
            tensor([0, 2, 3])
        """
        return offsets_of(self._table()[:, 0], self.device)

    @property
    def is_nested(self) -> bool:
        """True, as for a jagged tensor of torch's."""
        return True

    def positions(self) -> RaggedTensor:
        """Each item's position in its row, such as a model's `position_ids`.

        Examples:
            >>> RaggedTensor.from_values(torch.ones(3), torch.tensor([2, 1])).positions().tolist()
            [[0, 1], [0]]
        """
        lengths = self._table()[:, 0]
        steps = positions(np.zeros_like(lengths), lengths.copy(), self.device).long()
        return self._from_items(steps, lengths, self.batch_size)

    def dense(self) -> Tensor:
        """The rows as one tensor, which may be a view.

        Raises:
            RuntimeError: If they differ in shape.

        Examples:
            >>> RaggedTensor.from_values(torch.arange(4), torch.tensor([2, 2])).dense().shape
            torch.Size([2, 2])
        """
        return self._dense()

    def tolist(self) -> Any:
        """The numbers in nested lists.

        Examples:
            >>> RaggedTensor.from_values(torch.arange(3), torch.tensor([2, 1])).tolist()
            [[0, 1], [2]]
        """
        rows = self.detach().to("cpu")._rows()
        return nest([row.tolist() for row in rows], self.batch_size)

    def numel(self) -> int:
        """How many numbers the rows hold. `len` counts the rows.

        Examples:
            >>> RaggedTensor.from_list([torch.ones(2, 4), torch.ones(1, 4)]).numel()
            12
        """
        return int(self._table().prod(1).sum())

    @property
    def requires_grad(self) -> bool:
        """Whether the values require grad."""
        return self._read()[1].requires_grad

    @property
    def grad(self) -> RaggedTensor | None:
        """The gradient of a leaf's values, in the same rows; None if there is none."""
        seen = _, values, _ = self._read()
        grad = values.grad if values.is_leaf or values.retains_grad else None
        return None if grad is None else self._with_buffer(seen, grad)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether the values require grad.

        Args:
            requires_grad: Only a leaf can be given False.

        Raises:
            RuntimeError: If the values are integers, or False is given to a view or no leaf.

        Examples:
            >>> r = RaggedTensor.from_list([torch.ones(2), torch.ones(1)]).requires_grad_()
            >>> r.mean(1).sum().backward()
            >>> r.grad.tolist(), r.detach().requires_grad
            ([[0.5, 0.5], [1.0]], False)
        """
        if self.requires_grad and not requires_grad and self._is_view:
            raise BatchError("only a leaf can stop requiring grad, and no view. Use detach().")
        for values in self._grad_leaves():
            values.requires_grad_(requires_grad)
        return self

    def detach(self) -> RaggedTensor:
        """The same rows, cut off from the autograd graph. See `requires_grad_` for an example."""
        seen = self._read()
        return self._with_buffer(seen, seen[1].detach())

    def clone(self) -> RaggedTensor:
        """A copy of the rows.

        Examples:
            >>> r = RaggedTensor.from_list([torch.tensor([1, 2]), torch.tensor([3])])
            >>> labels = r.clone()
            >>> labels[:, :1] = -100
            >>> labels.tolist(), r.tolist()
            ([[-100, 2], [-100]], [[1, 2], [3]])
        """
        _, values, layout = self._read()
        return self._copy_of(values, layout)

    @property
    def lengths(self) -> Tensor:
        """The size of each row's first dim, on the CPU."""
        return self._layout[..., SIZES].clone()

    def unbind(self, dim: int = 0) -> tuple[Any, ...]:
        """Views of the rows along a batch dim: tensors, or ragged if batch dims remain.

        Args:
            dim: One of the batch dims.

        Raises:
            IndexError: If `dim` is none of them.

        Examples:
            >>> RaggedTensor.from_values(torch.arange(3), torch.tensor([2, 1])).unbind()
            (tensor([0, 1]), tensor([2]))
        """
        if isinstance(dim, int) and len(self.batch_size) <= dim < self.ndim:
            raise BatchIndexError(
                f"dim {dim} lies within the rows, which may be uneven. Use padded().unbind({dim})."
            )
        op = plan_unbind(self.batch_size, find_dim(dim, len(self.batch_size)))
        return tuple(self._rows() if op.rank == 1 else self._split(op, op.batches))

    def padded(
        self, fill: complex = 0, side: str = "right", *, length: int | None = None
    ) -> Tensor:
        """One tensor, in which each dim of each row is filled up to the longest.

        Args:
            fill: A number that the dtype can hold.
            side: Where the padding goes: "right" or "left".
            length: The size of the rows' first dim in the result. A longer row is an error.

        Raises:
            RuntimeError: If the dtype cannot hold `fill`, or a row is longer than `length`.
            ValueError: If `side` is neither.

        Examples:
            >>> RaggedTensor.from_list([torch.tensor([1, 2]), torch.tensor([3])]).padded(length=3)
            tensor([[1, 2, 0],
                    [3, 0, 0]])
        """
        return self._padded(fill, side, self._padded_shape(length))

    def _padded_shape(self, length: int | None) -> list[int]:
        shape = self._longest()
        if length is not None and length < shape[0]:
            raise BatchError(
                f"expected rows of at most length={length}, got one of {shape[0]}. "
                f"Cut them first, as in r[:, :{length}]."
            )
        return shape if length is None else [length, *shape[1:]]

    def mask(self, side: str = "right", dims: int = 1, *, length: int | None = None) -> Tensor:
        """True where `padded(side=side, length=length)` holds data.

        Args:
            side: Where the padding goes: "right" or "left".
            dims: How many of a row's dims the mask has, after the batch dims.
            length: The size of the rows' first dim in the result; by default the longest.

        Raises:
            RuntimeError: If a row is longer than `length`.
            ValueError: If `side` is neither, or the rows do not have so many dims.

        Examples:
            >>> RaggedTensor.from_list([torch.ones(2), torch.ones(1)]).mask("left")
            tensor([[ True,  True],
                    [False,  True]])
        """
        longest = self._padded_shape(length)
        if not 1 <= dims <= len(longest):
            raise ArgumentError(f"expected dims from 1 to {len(longest)}, got {dims}.")
        return self._mask(side, longest[:dims])

    def to_nested(self) -> Tensor:
        """A jagged tensor of torch's. That needs one batch dim, and one dim that varies.

        It shares the memory where torch's layout allows: if the rows' first dim is the ragged
        one. Those made from rows of equal lengths can be combined.

        Raises:
            RuntimeError: If there are more batch dims, or the rows differ in more than one dim.

        Examples:
            >>> jagged = RaggedTensor.from_list([torch.ones(2, 4), torch.ones(1, 4)]).to_nested()
            >>> jagged.layout, jagged.offsets().tolist()
            (torch.jagged, [0, 2, 3])
        """
        return to_jagged(self)

    def to(self, *args: Any, **kwargs: Any) -> RaggedTensor:
        """Move or cast the rows, as `Tensor.to` does. The lengths stay on the CPU.

        Args:
            *args: A device, a dtype, or a tensor to take both from.
            **kwargs: The keywords of `Tensor.to`, such as `non_blocking`.

        Examples:
            >>> RaggedTensor.from_list([torch.ones(2), torch.ones(1)]).to(torch.int64).tolist()
            [[1, 1], [1]]
        """
        values = self._values()
        moved = values.to(*args, **kwargs)
        return self if moved is values else self._with_values(moved)

    def float(self) -> RaggedTensor:
        """Cast the rows to float32. See `to` for an example."""
        return self.to(torch.float32)

    def long(self) -> RaggedTensor:
        """Cast the rows to int64. See `to` for an example."""
        return self.to(torch.int64)

    def cpu(self) -> RaggedTensor:
        """Move the rows to the CPU. See `to` for an example."""
        return self.to("cpu")

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, options = getattr(func, "__name__", ""), dict(kwargs or {})
        if not (options.get("out") is not None or options.get("inplace")):
            if not args:  # torch's names for the first argument.
                args = [options.pop(key) for key in ("input", "tensors") if key in options]
            if name in ("cat", "concat", "concatenate"):
                like = next(part for part in args[0] if isinstance(part, RaggedTensor))
                return cat_ragged(like, args[0], _cat_dim(*args[1:], **options))
            if name in _METHODS and args and isinstance(args[0], RaggedTensor):
                # torch.nn.functional passes these on, though they were not given.
                given = {k: v for k, v in options.items() if k != "_stacklevel" and v is not None}
                return getattr(args[0], name)(*args[1:], **given)
            operands = [*args, *options.values()]
            if is_elementwise(name) and (name != "where" or len(operands) == 3):

                def call(*items: Any) -> Any:
                    return func(
                        *items[: len(args)], **dict(zip(options, items[len(args) :], strict=True))
                    )

                like = next(each for each in operands if isinstance(each, RaggedTensor))
                return elementwise(like, call, operands)
        raise EntryTypeError(f"expected a tensor, got a RaggedTensor. {_PAD} {_MAP}")

    if not TYPE_CHECKING:
        # This only turns a newcomer's mistake into an error that has the fix.

        @property
        def shape(self):
            """There is none; see `batch_size` and `lengths`."""
            raise AttributeError(f"a RaggedTensor has a batch_size and lengths, no shape. {_PAD}")

    def __len__(self) -> int:
        return len(self._layout[..., START])

    def __iter__(self) -> Iterator[Any]:
        if is_asked_for_a_batch_size():
            return iter([None])
        return iter(self.unbind())  # Backward through an index for each row would be quadratic.

    def __repr__(self) -> str:
        return f"RaggedTensor(batch_size={list(self.batch_size)}, rows={describe_rows(self, ())})"


def _cat_dim(dim: int = 0, *, axis: int | None = None, out: None = None) -> int:
    return dim if axis is None else axis


def describe_rows(ragged: RaggedEntry, before: Sequence[int]) -> str:
    """Such as `f32[*, 4]`, with the dims `before` in front."""
    dims = ["*" if size is None else size for size in ragged._even_dims()]
    text = describe_tensor(ragged.dtype, [*before, *dims])
    classes = {subclass.cls.__name__ for subclass in ragged._arena.subclasses if subclass}
    return f"{classes.pop()} {text}" if len(classes) == 1 else text
