"""Columns of strings in a form that forked workers can share."""

from __future__ import annotations

import numpy as np

from tdinterop._entries.described import Described, as_described
from tdinterop._entries.objects import NonTensorStack
from tdinterop._entries.pool import Box, StoredObjects, count, take
from tdinterop._tree.node import Node, find, leaves, shallow_copy

_MANY = 10_000


def with_packed_strings(node: Node) -> Node:
    """The same rows, with each long column of strings or bytes as one object.

    Reading an object writes its reference count, so a worker would copy every page of them.
    """
    out = shallow_copy(node)
    for path, entry in leaves(node):
        own = as_described(entry)
        if isinstance(own.data, NonTensorStack) and own.data.batch_size.numel() >= _MANY:
            _, box, index = own.data._read()
            items = take(box.open(), index) if type(box.open()) is list else []
            if items and set(map(type, items)) - {type(None)} in ({str}, {bytes}):
                packed = NonTensorStack._over(Box(_Packed(items)), count(index.shape))
                stored = Described(packed, own.spec, own.rows) if own is entry else packed
                find(out, path[:-1])._entries[path[-1]] = stored
    return out


class _Packed(StoredObjects):
    def __init__(self, items: list[str | None] | list[bytes | None]) -> None:
        self._is_text = any(type(item) is str for item in items)
        parts = [
            item.encode("utf-8", "surrogatepass") if isinstance(item, str) else item or b""
            for item in items
        ]
        self._bytes = b"".join(parts)
        self._edges = np.append(0, np.fromiter(map(len, parts), np.int64, len(parts)).cumsum())
        self._is_none = np.fromiter((item is None for item in items), bool, len(items))

    def take(self, ids: list[int]) -> list[str | bytes | None]:
        at, data = np.array(ids, np.int64), self._bytes
        spans = zip(self._edges[at].tolist(), self._edges[at + 1].tolist(), strict=True)
        items: list[str | bytes | None] = (
            [data[start:stop].decode("utf-8", "surrogatepass") for start, stop in spans]
            if self._is_text
            else [data[start:stop] for start, stop in spans]
        )
        for place in np.flatnonzero(self._is_none[at]).tolist():
            items[place] = None
        return items
