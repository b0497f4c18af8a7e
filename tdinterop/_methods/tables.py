"""The only calls from the core up to an adapter, which is imported when it is needed."""

from __future__ import annotations

import importlib
from typing import Any, Self

from tdinterop._tree.node import Node


class TableMethods(Node):
    """These need the `pandas` and `arrow` extras."""

    __slots__ = ()

    @classmethod
    def from_pandas(cls, df: Any, **options: Any) -> Self:
        """`tdinterop.adapters.pandas.from_pandas`, into this class."""
        return cls._root(_adapter("pandas").from_pandas(df, **options))  # type: ignore[no-any-return]

    def to_pandas(self) -> Any:
        """`tdinterop.adapters.pandas.to_pandas`."""
        return _adapter("pandas").to_pandas(self)

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return _adapter("arrow").to_arrow(self).__arrow_c_stream__(requested_schema)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"tdinterop.adapters.{name}")
