"""Joining text that pandas 2 imported, as objects, with text that pandas 3 imported, as `str`.

It is here and not in the adapter, since stored containers are joined without pandas.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tdinterop._entries.spec import Spec

_OBJECT = ("numpy", "object")


def with_text_as_objects(spec: Spec) -> Spec:
    """The spec with `object` in place of pandas' `str`, which is how `pd.concat` unites them."""
    stored = spec.source.get("pandas")
    if not isinstance(stored, dict):
        return spec
    stored = stored | {n: _as_object(stored[n]) for n in ("type", "categories") if n in stored}
    if "columns" in stored:
        is_multi, names, types = stored["columns"]
        stored["columns"] = (is_multi, names, [_as_object(each) for each in types])
        if stored["columns"] == (False, [None], [_OBJECT]):  # pandas 2 records nothing for these.
            del stored["columns"]
    source = {n: v for n, v in {**spec.source, "pandas": stored}.items() if n != "pandas" or v}
    dtype = "object" if stored.get("type") == _OBJECT else spec.dtype
    return spec.replace(source=source, dtype=dtype)


def _as_object(dtype: tuple[object, ...]) -> tuple[object, ...]:
    return _OBJECT if dtype[0] == "string" and not dtype[2] else dtype
