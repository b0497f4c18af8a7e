"""Square brackets, length and iteration."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Self, overload

import torch
from torch import Tensor

from tdinterop._disguises.dataset import AsDataset
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._keys import Key, to_path
from tdinterop._plans.indexing import Index, plan_index, plan_region
from tdinterop._plans.shapes import plan_unbind
from tdinterop._tree.insert import put
from tdinterop._tree.node import Node, find, item, leaves
from tdinterop._tree.repeats import write_again
from tdinterop._tree.rows import map_rows, split_rows
from tdinterop._tree.write import write

_ROWS_AT_ONCE = 256  # Unbinding is faster than indexing, and in blocks it needs little memory.


class IndexMethods(Node, AsDataset):
    """A key gives an entry; any other index gives rows."""

    __slots__ = ()

    @overload
    def __getitem__(self, index: Key) -> Any: ...
    @overload
    def __getitem__(self, index: Index) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is str:
            entry = self._entries.get(index)
            return entry if type(entry) is Tensor else item(find(self, (index,)))
        if isinstance(index, (tuple, str)) and (path := to_path(index)) is not None:
            return item(find(self, path))
        return map_rows(self, plan_index(self._batch_size, index))

    def __setitem__(self, index: Key | Index, value: Any) -> None:
        if type(index) is int and isinstance(value, Node) and write_again(self, index, value):
            return
        path = (index,) if type(index) is str else to_path(index)
        if path is None:
            write(self, plan_region(self._batch_size, index), value, create=True)
        else:
            put(self, path, value)

    def _ipython_key_completions_(self) -> list[Key]:
        nested = [path for path, _ in leaves(self) if len(path) > 1]
        return [*self._entries, *nested]

    def __len__(self) -> int:
        return _length(self)

    def __iter__(self) -> Iterator[Self]:
        starts = range(0, _length(self), _ROWS_AT_ONCE)
        blocks = (self[start : start + _ROWS_AT_ONCE] for start in starts)
        return itertools.chain.from_iterable(
            split_rows(block, plan_unbind(block._batch_size, 0)) for block in blocks
        )

    def minibatches(
        self,
        size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
    ) -> Iterator[Self]:
        """One epoch of batches along the first batch dim: views, or copies if shuffled.

        Args:
            size: The number of rows in a batch.
            shuffle: Whether the rows come in a random order.
            drop_last: Leave out a last batch that is smaller.
            generator: Draws the order. By default that is torch's global one.

        Raises:
            ValueError: If `size` is not positive.
            TypeError: If there are no batch dims.

        Examples:
            >>> td = TensorDict(name=list("abcde"), batch_size=[5])
            >>> [batch["name"] for batch in td.minibatches(2)]
            [['a', 'b'], ['c', 'd'], ['e']]
        """
        if size <= 0:
            raise ArgumentError(f"the size of a batch must be positive, got {size}.")
        rows = _length(self)
        starts = range(0, rows - size + 1 if drop_last else rows, size)
        if not shuffle:
            return (self[start : start + size] for start in starts)
        device = "cpu" if generator is None else generator.device
        order: Tensor = torch.randperm(rows, generator=generator, device=device)
        return (self[order[start : start + size]] for start in starts)


def _length(node: Node) -> int:
    if not node._batch_size:
        raise EntryTypeError(
            "a container with no batch dims has no rows to count or iterate. Set a batch_size, "
            "or use keys(). A DataLoader with batch_size=None needs collate_fn=tdinterop.collate."
        )
    return node._batch_size[0]
