"""Assertions for tests that use containers."""

from __future__ import annotations

import torch
from torch import Tensor

from tdinterop._collection import TensorCollection
from tdinterop._entries.dense import kind
from tdinterop._entries.nulls import same_nulls
from tdinterop._entries.reading import Compare, difference
from tdinterop._entries.subclasses import as_plain, subclass_of
from tdinterop._errors import EntryTypeError
from tdinterop._keys import Path, to_key
from tdinterop._tree.node import Node, Stored

__all__ = ["assert_close"]


def assert_close(
    actual: TensorCollection,
    expected: TensorCollection,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_dtype: bool = True,
    check_device: bool = True,
    check_names: bool = True,
) -> None:
    """Assert that two containers agree in class, batch size, keys, kinds, specs, nulls and values.

    Tensors are compared by `torch.testing.assert_close`, and by subclass and metadata. Python
    objects must be equal. The order of keys does not matter.

    Args:
        actual: The container under test.
        expected: What it should be.
        rtol: The relative tolerance. Give it with `atol`, or neither for torch's by dtype.
        atol: The absolute tolerance.
        equal_nan: Whether NaN equals NaN.
        check_dtype: Whether tensors must have the same dtype.
        check_device: Whether tensors must be on the same device.
        check_names: Whether the batch dims must have the same names.

    Raises:
        AssertionError: If they differ. It lists every entry that does.
        TypeError: If either is no container.

    Examples:
        >>> assert_close(TensorDict(x=1.0), TensorDict(x=1.000001))
        >>> assert_close(TensorDict(x=1.0), TensorDict(x=1.0, y=2.0))
        Traceback (most recent call last):
        AssertionError: The containers differ:
          entry 'y': missing.
    """
    if not isinstance(actual, Node) or not isinstance(expected, Node):
        raise EntryTypeError(
            f"expected two containers, got {type(actual).__name__} and {type(expected).__name__}."
        )

    def compare(first: Tensor, second: Tensor) -> str | None:
        if subclass_of(first) != subclass_of(second):
            return (
                f"expected {subclass_of(second) or 'Tensor'}, got {subclass_of(first) or 'Tensor'}."
            )
        try:
            torch.testing.assert_close(
                as_plain(first),
                as_plain(second),
                rtol=rtol,
                atol=atol,
                equal_nan=equal_nan,
                check_dtype=check_dtype,
                check_device=check_device,
            )
        except AssertionError as error:
            return " ".join(str(error).split())
        return None

    found = _differences(actual, expected, compare, check_names, ())
    if found:
        lines = [f"entry {to_key(path)!r}: {text}" if path else text for path, text in found]
        raise AssertionError("\n  ".join(["The containers differ:", *lines]))


def _differences(
    actual: Stored, expected: Stored, compare: Compare, check_names: bool, path: Path
) -> list[tuple[Path, str]]:
    if not isinstance(actual, Node) and not isinstance(expected, Node):
        text = difference(actual, expected, compare)
        return [] if text is None else [(path, text)]
    if (
        not (isinstance(actual, Node) and isinstance(expected, Node))
        or actual._root is not expected._root
    ):
        return [(path, f"expected {_label(expected)}, got {_label(actual)}.")]
    if actual._batch_size != expected._batch_size:
        sizes = list(expected._batch_size), list(actual._batch_size)
        return [(path, f"expected the batch size {sizes[0]}, got {sizes[1]}.")]
    found = []
    if actual._spec != expected._spec:
        found.append((path, f"expected {expected._spec}, got {actual._spec}."))
    elif not same_nulls(actual._valid, expected._valid):
        found.append((path, "has its nulls in other places."))
    if check_names and actual._names != expected._names:
        found.append((path, f"expected the names {expected._names}, got {actual._names}."))
    for key in expected._entries | actual._entries:
        if key in actual._entries and key in expected._entries:
            pair = actual._entries[key], expected._entries[key]
            found += _differences(*pair, compare, check_names, (*path, key))
        else:
            found.append(((*path, key), "unexpected." if key in actual._entries else "missing."))
    return found


def _label(entry: Stored) -> str:
    return f"a {entry._root.__name__}" if isinstance(entry, Node) else kind(entry)._label
