"""DataFrames and Series to containers and back, with their types, labels and index."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("pandas"):
    from tdinterop.adapters.pandas._export import to_pandas
    from tdinterop.adapters.pandas._import import from_pandas

__all__ = ["from_pandas", "to_pandas"]
