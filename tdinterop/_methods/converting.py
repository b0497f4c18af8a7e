"""The only calls from the core up to an adapter, which is imported when it is needed."""

from __future__ import annotations

import importlib
from typing import Any, Self

from tdinterop._tree.node import Node


class ConvertingMethods(Node):
    """These need the `pandas`, `arrow` and `tensordict` extras."""

    __slots__ = ()

    @classmethod
    def from_pandas(cls, df: Any, **options: Any) -> Self:
        """`tdinterop.adapters.pandas.from_pandas`, into this class."""
        return cls._root(_adapter("pandas").from_pandas(df, **options))  # type: ignore[no-any-return]

    @staticmethod
    def _convert_foreign(value: object) -> Any:
        return _adapter("tensordict")._read_value(value)

    def to_pandas(self) -> Any:
        """`tdinterop.adapters.pandas.to_pandas`."""
        return _adapter("pandas").to_pandas(self)

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return _adapter("arrow").to_arrow(self).__arrow_c_stream__(requested_schema)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"tdinterop.adapters.{name}")
