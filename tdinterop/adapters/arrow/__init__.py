"""Arrow tables and streams, and so Polars, DuckDB and Parquet."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("arrow"):
    from tdinterop.adapters.arrow._sources import from_arrow, iter_arrow
    from tdinterop.adapters.arrow._writing import to_arrow

__all__ = ["from_arrow", "iter_arrow", "to_arrow"]
