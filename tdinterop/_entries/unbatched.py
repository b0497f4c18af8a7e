"""A tensor outside the batch dims."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor

from tdinterop._entries.base import Buffers, Entry, Leaf
from tdinterop._entries.casts import cast_exactly, scalar_like
from tdinterop._entries.equality import same_tensor
from tdinterop._entries.subclasses import keep_subclass
from tdinterop._entries.writes import Writes
from tdinterop._errors import BatchError, EntryKeyError, EntryTypeError
from tdinterop._plans.dims import NO_BATCH, SizeLike, to_size
from tdinterop._plans.indexing import whole_region
from tdinterop._plans.ops import JoinOp, ReduceOp, Region, RowOp, ValueOp
from tdinterop._torch_private import outside_graph, owner


class UnbatchedTensor(Entry):
    """One tensor for the whole batch, such as class weights or a static mask.

    Batch operations pass it on untouched. Moves, casts, maths and autograd reach its data.

    Args:
        data: A tensor of any shape. It is not copied.
        batch_size: Not needed, since a container gives it its own.

    Raises:
        TypeError: If `data` is no tensor.

    Examples:
        >>> td = TensorDict(x=[1, 2], weights=UnbatchedTensor(torch.arange(3)), batch_size=[2])
        >>> doubled = td[:1] * 2
        >>> doubled["x"], doubled["weights"]
        (tensor([2]), tensor([0, 2, 4]))
    """

    __slots__ = ("_batch_size", "_borrowed", "_data")
    _name = "unbatched"
    _label = "an UnbatchedTensor"
    _whole = True
    _precedence = 4

    def __init__(self, data: Tensor, batch_size: SizeLike | None = None) -> None:
        if not isinstance(data, Tensor):
            raise EntryTypeError(
                f"UnbatchedTensor expected a tensor, got {type(data).__name__}. "
                "Convert it with torch.as_tensor(), or use NonTensorData."
            )
        self._data = data
        # A copy of some rows shares the data with its source, until it is written.
        self._borrowed = False
        self._batch_size = NO_BATCH if batch_size is None else to_size(batch_size)

    @property
    def data(self) -> Tensor:
        """The tensor, still attached to the autograd graph."""
        return self._data

    @property
    def batch_size(self) -> Size:
        """The batch size of the container that holds this."""
        return self._batch_size

    @property
    def shape(self) -> Size:
        """The data's own shape."""
        return self._data.shape

    @property
    def dtype(self) -> torch.dtype:
        """The data's dtype."""
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        """The data's device."""
        return self._data.device

    @property
    def requires_grad(self) -> bool:
        """Whether the data requires grad."""
        return self._data.requires_grad

    @property
    def grad(self) -> Tensor | None:
        """The data's gradient."""
        return self._data.grad

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Call `backward` on the data.

        Args:
            *args: Those of `Tensor.backward`, such as the gradient.
            **kwargs: Likewise, such as `retain_graph`.

        Raises:
            RuntimeError: If the data does not require grad, or has several numbers and no gradient.

        Examples:
            >>> w = torch.tensor(3.0, requires_grad=True)
            >>> UnbatchedTensor(w * w).backward()
            >>> w.grad.item()
            6.0
        """
        self._data.backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        """The address of the data.

        Examples:
            >>> td = TensorDict(w=UnbatchedTensor(torch.ones(3)), batch_size=[2])
            >>> td[[1]].get("w").data_ptr() == td.get("w").data_ptr()
            True
        """
        return self._data.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """The data's storage.

        Examples:
            >>> UnbatchedTensor(torch.ones(3)).untyped_storage().nbytes()
            12
        """
        return self._data.untyped_storage()

    def to(self, *args: Any, **kwargs: Any) -> UnbatchedTensor:
        """Move or cast the data, as `Tensor.to` does.

        Args:
            *args: A device, a dtype, or a tensor to take both from.
            **kwargs: The keywords of `Tensor.to`, such as `non_blocking`.

        Examples:
            >>> UnbatchedTensor(torch.ones(3)).to(torch.int64)
            UnbatchedTensor(tensor([1, 1, 1]), batch_size=[])
        """
        return self._like(keep_subclass(self._data.to(*args, **kwargs), self._data))

    def float(self) -> UnbatchedTensor:
        """Cast the data to float32. See `to` for an example."""
        return self.to(torch.float32)

    def state_dict(self) -> dict[str, Tensor]:
        """The detached data, under the key `data`. See `load_state_dict` for an example."""
        return {"data": self._data.detach()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copy in the data from `state_dict()`.

        Args:
            state_dict: A tensor of the data's shape, under the key `data`.

        Raises:
            KeyError: If it has any other key, or none.
            RuntimeError: If the tensor does not fit the data's shape or dtype.

        Examples:
            >>> weights = UnbatchedTensor(torch.zeros(2))
            >>> weights.load_state_dict(UnbatchedTensor(torch.ones(2)).state_dict())
            >>> weights.data.tolist()
            [1.0, 1.0]
        """
        if list(state_dict) != ["data"]:
            raise EntryKeyError(f"expected only the key 'data', got {list(state_dict)}.")
        writes = Writes()
        with torch.no_grad():
            own = self._write(whole_region(NO_BATCH), UnbatchedTensor(state_dict["data"]), writes)
            writes.commit()
        if own is not None:
            self._data, self._borrowed = own._data, False

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(operator.ne, other)

    def _compare(self, fn: Callable[[Tensor, Any], Any], other: object) -> Tensor:
        result = fn(self._data, other._data if isinstance(other, UnbatchedTensor) else other)
        if not isinstance(result, Tensor):
            raise EntryTypeError(f"expected a number or a tensor, got {type(other).__name__}.")
        return result

    def __hash__(self) -> int:
        return id(self)  # As a tensor's is.

    def __bool__(self) -> bool:
        return bool(self._data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return (
            np.array(self._data.numpy(), dtype) if copy else np.asarray(self._data.numpy(), dtype)
        )

    def __repr__(self) -> str:
        return f"UnbatchedTensor({self._data!r}, batch_size={list(self._batch_size)})"

    def _like(
        self, data: Tensor, batch: Size | None = None, *, borrowed: bool = False
    ) -> UnbatchedTensor:
        entry = UnbatchedTensor(data)
        entry._borrowed = borrowed or (self._borrowed and owner(data) == owner(self._data))
        entry._batch_size = self._batch_size if batch is None else batch
        return entry

    def _item(self) -> Tensor:
        return self._data

    def _fit(self, batch: Size) -> UnbatchedTensor:
        return self if batch == self._batch_size else self._like(self._data, batch)

    def _to_buffers(self) -> Buffers:
        return Buffers(UnbatchedTensor, self._data, None, None, self)

    @classmethod
    def _from_buffers(cls, buffers: Buffers) -> Leaf:
        source, values = buffers.source, buffers.values
        assert values is not None
        return source._like(values) if isinstance(source, UnbatchedTensor) else cls(values)

    def _map_rows(self, op: RowOp, batch: Size) -> UnbatchedTensor:
        return self._like(self._data, batch, borrowed=not op.view)

    def _map_values(self, op: ValueOp, operands: Sequence[Leaf]) -> Any:
        if op.rows_only:
            return self._like(self._data, borrowed=True)
        tensors = []
        for operand in operands:
            if isinstance(operand, Tensor) and operand.ndim and op.rank:
                raise BatchError(
                    "an UnbatchedTensor has no rows to pair with a value for each row. "
                    "Use exclude() first, or a number as the operand."
                )
            if not isinstance(operand, (Tensor, UnbatchedTensor)):
                raise self._mismatch(operand)
            tensors.append(operand if isinstance(operand, Tensor) else operand._data)
        result = keep_subclass(op.fn(self._data, *tensors), self._data)
        return self._like(result) if isinstance(result, Tensor) else result

    def _reduce(self, op: ReduceOp, batch: Size) -> UnbatchedTensor:
        return self._like(self._data, batch, borrowed=True)

    def _join(self, parts: Sequence[Leaf], op: JoinOp, batch: Size) -> UnbatchedTensor:
        for part in parts:
            if not isinstance(part, UnbatchedTensor):
                raise self._mismatch(part)
            if part._data is not self._data and torch.compiler.is_compiling():
                return outside_graph(self._join, parts, op, batch)  # type: ignore[no-any-return]
            if not same_tensor(self._data, part._data):
                raise BatchError(
                    "expected the same UnbatchedTensor in every container, got different ones. "
                    "To keep one a row, store it as an ordinary tensor."
                )
        return self._like(self._data, batch, borrowed=True)

    def _accept(self, value: object, batch: Size, rank: int) -> object:
        if isinstance(value, (int, float, complex)):
            value = scalar_like(value, self._data).expand(self.shape)
        return UnbatchedTensor(value) if isinstance(value, Tensor) else value

    def _write(self, region: Region, source: Leaf, writes: Writes) -> UnbatchedTensor | None:
        if not isinstance(source, UnbatchedTensor):
            raise self._mismatch(source)
        if region.index is not None or source._data is self._data:
            return None
        if source.shape != self.shape:
            raise BatchError(
                f"expected the shape {list(self.shape)}, got {list(source.shape)}. "
                "set() replaces an entry."
            )
        if self._borrowed:
            return self._like(
                keep_subclass(cast_exactly(source._data, self._data).clone(), self._data)
            )
        writes.copy(self._data, None, source._data)
        return None
