"""The container with free keys."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from types import GenericAlias
from typing import Any, Self

import numpy as np
from torch import Tensor

from tdinterop._collection import TensorCollection, inherit_spec, settings
from tdinterop._disguises.fields import ORIGINAL
from tdinterop._disguises.protocol import rebuild, replaced
from tdinterop._disguises.ranks import USUAL_RANKS
from tdinterop._entries.base import Entry
from tdinterop._entries.column import Column
from tdinterop._errors import ArgumentError, EntryTypeError
from tdinterop._methods.placement import Device
from tdinterop._plans.dims import NO_BATCH, SizeLike, to_names, to_size
from tdinterop._tree.insert import fill, pairs
from tdinterop._tree.node import Node, adopt, set_batch_size

_COLUMNS = (list, tuple, Tensor, np.ndarray, Entry, Column)


class TensorDict(TensorCollection):
    """A mapping of entries that share their leading dims, and act as one tensor of that shape.

    `len` and iteration go over the first batch dim; `keys()` gives the keys.

    Args:
        source: A mapping or a container. Nested mappings become nested containers. An entry
            that has the name of one of these arguments goes in here.
        batch_size: The dims that every entry starts with. By default there are none.
        device: If given, every tensor is kept on it.
        names: A name or None for each batch dim.
        lock: Whether to lock the result.
        non_blocking: Accepted for programs written for tensordict; these moves always wait.
        **entries: More entries, as keywords.

    Raises:
        RuntimeError: If an entry does not start with the batch size.
        TypeError: If a value cannot be stored without loss, as a DataFrame cannot.
        ValueError: If a key is given twice, or the names do not fit the batch dims.

    Examples:
        >>> td = TensorDict(ids=[[7, 2], [4], [5]], text=["a b", "c", "d"], batch_size=[3])
        >>> td[[2, 0]].decode()
        [{'ids': [5], 'text': 'd'}, {'ids': [7, 2], 'text': 'a b'}]
    """

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._start_ranks(is_rank_zero=True)

    def __class_getitem__(cls, types: object) -> Any:
        return GenericAlias(cls, types)

    def __new__(cls, /, *args: Any, **options: Any) -> Self:
        # Start in the right class where that is plain to see: a compiled graph cannot change it.
        size = args[1] if len(args) > 1 else options.get("batch_size")
        if isinstance(size, (tuple, list)) and len(size) < USUAL_RANKS:
            return object.__new__(cls._ranks[len(size)])  # type: ignore[no-any-return]
        if size is None and args and isinstance(args[0], Node):
            size = args[0]._batch_size
        if isinstance(size, (tuple, list, int)):
            return object.__new__(cls._class_for(1 if isinstance(size, int) else len(size)))
        return object.__new__(cls)

    def __init__(
        self,
        /,
        source: Mapping[Any, Any] | TensorCollection | None = None,
        batch_size: SizeLike | None = None,
        device: Device | None = None,
        names: Sequence[str | None] | None = None,
        *,
        lock: bool = False,
        non_blocking: bool = False,
        **entries: Any,
    ) -> None:
        self._entries, self._locked, self._holders, self._base = {}, False, None, None
        self._names = self._spec = self._valid = self._device = self._family = None
        usual = type(source) is dict and names is None and device is None and not entries
        if usual and batch_size is not None and not lock:
            set_batch_size(self, to_size(batch_size))
            fill(self, source)
            return
        _check_no_entry(source, device, lock, non_blocking)
        if ORIGINAL in entries:
            source, entries = replaced(entries), {}
        elif source is not None and not isinstance(source, (dict, Node)):
            source = adopt(source)
        batch, names, self._device = settings(source, batch_size, names, device)
        if batch and isinstance(names, list) and len(batch) != len(names) == batch[0]:
            raise ArgumentError(
                f"expected {len(batch)} names, one a batch dim, got one a row. An entry called "
                '"names" goes in TensorDict({"names": ...}).'
            )
        original = source
        if source is not None and entries:
            given = dict(pairs(source))
            if given.keys() & entries.keys():
                twice = sorted(given.keys() & entries.keys())
                raise ArgumentError(f"{twice} came both in the mapping and as keywords.")
            source = given | entries
        source = entries if source is None else source
        if batch is None and type(self)._rank:
            rebuild(self, source, names)
        else:
            set_batch_size(self, batch or NO_BATCH)
            self._names = to_names(names, len(self._batch_size))
            fill(self, source)
        inherit_spec(self, original)
        self._locked = lock


def _check_no_entry(source: object, device: object, lock: object, non_blocking: object) -> None:
    """Refuse what was meant as an entry, but has the name of an argument."""
    if isinstance(source, (*_COLUMNS, str)):
        raise EntryTypeError(
            f"expected a mapping from keys to values, got {type(source).__name__}. Join a list of "
            'samples with collate(). An entry called "source" goes in TensorDict({"source": ...}).'
        )
    for name, value in (("device", device), ("lock", lock), ("non_blocking", non_blocking)):
        if isinstance(value, _COLUMNS):
            raise EntryTypeError(
                f"{name} is an argument of TensorDict, and got a {type(value).__name__}. For an "
                f'entry of that name, write TensorDict({{"{name}": ...}}).'
            )


# `__new__` only picks the class, but it is what `inspect` and `help` would show.
TensorDict.__new__.__signature__ = inspect.signature(TensorDict.__init__)  # type: ignore[attr-defined]
Node._plain = TensorDict
TensorDict._start_ranks(is_rank_zero=True)
