"""The error for an adapter whose library is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Put an adapter's imports of its library in this block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"tdinterop.adapters.{name} needs {error.name}, which is not installed. Install the "
            f"extra tdinterop[{name}]; in a clone: pip install '.[{name}]'.",
            name=error.name,
        ) from error
