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
        """A container of this class with a row for each row of a DataFrame.

        Args:
            df: A DataFrame or a Series. It is not changed.
            **options: Those of `tdinterop.adapters.pandas.from_pandas`, such as `columns`.

        Raises:
            ImportError: If pandas is not installed.
            TypeError: If `df` is of another type.
            KeyError: If this is a TensorClass, and a column is not one of its fields.

        Examples:
            >>> import pandas as pd
            >>> td = TensorDict.from_pandas(pd.DataFrame({"pet": pd.Categorical(["dog", "cat"])}))
            >>> td["pet"], td.decode("pet")
            (tensor([1, 0]), ['dog', 'cat'])
        """
        return cls._root(_adapter("pandas").from_pandas(df, **options))  # type: ignore[no-any-return]

    @staticmethod
    def _convert_foreign(value: object) -> Any:
        return _adapter("tensordict")._read_value(value)

    def to_pandas(self) -> Any:
        """A new DataFrame with these rows, as `tdinterop.adapters.pandas.to_pandas` makes it.

        Raises:
            ImportError: If pandas is not installed.

        Examples:
            >>> df = TensorDict(obs={"x": [1, 2]}, name=["a", "b"], batch_size=[2]).to_pandas()
            >>> df.to_dict("list")
            {'obs.x': [1, 2], 'name': ['a', 'b']}
        """
        return _adapter("pandas").to_pandas(self)

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return _adapter("arrow").to_arrow(self).__arrow_c_stream__(requested_schema)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"tdinterop.adapters.{name}")
