"""The rule that says which entries have one item a token."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tdinterop._collection import TensorCollection
from tdinterop._entries.column import Column
from tdinterop._entries.ragged.items import Ints
from tdinterop._errors import ArgumentError, BatchError, EntryTypeError, require_path
from tdinterop._keys import Key, Path, to_key

SEQ_LENGTHS = "seq_lengths"
SEQ_PARTS = "seq_parts"
# What tokenizers, chat templates and trainers call such entries.
_NAMES = frozenset(
    {"attention_mask", "token_type_ids", "position_ids", "special_tokens_mask", "offset_mapping"}
    | {"assistant_masks", "completion_mask", "mm_token_type_ids", "shift_labels"}
)
_LABELS = frozenset({"labels", "label", "label_ids"})


def find_per_token(
    td: TensorCollection,
    key: Key = "input_ids",
    *,
    per_token: Iterable[Key] = (),
    per_row: Iterable[Key] = (),
) -> list[Key]:
    """The keys of the entries that have one item a token, as `pack` and collators find them.

    They are `key`, the names that tokenizers use, such as "attention_mask", and every other
    entry of numbers that is as long as `key` in each row. Rows of one length are no evidence, so
    there such an entry must be named, unless it is the integer "labels".

    Args:
        td: Rows, or packs, with one batch dim.
        key: The tokens.
        per_token: Entries that have one item a token.
        per_row: Entries that do not, whatever their lengths.

    Raises:
        RuntimeError: If an entry must be named, or is named and has other lengths.
        KeyError: If a key is missing.
        TypeError: If `td` is no container with one batch dim, or the tokens are no sequences.
        ValueError: If a key in `per_row` is also the tokens, or in `per_token`.

    Examples:
        >>> td = TensorDict(input_ids=[[5, 6], [7]], weight=[[1, 2], [3]], batch_size=[2])
        >>> find_per_token(td.replace(tags=[[1], [2, 3]]))
        ['input_ids', 'weight']
    """
    lengths = token_lengths(td, key)
    columns = {
        require_path(name): TensorCollection.column(td, name)
        for name in TensorCollection.keys(td, include_nested=True, leaves_only=True)
    }
    main, tokens, rows = require_path(key), _paths(td, per_token), _paths(td, per_row)
    for path in (tokens | {main}) & rows:
        raise ArgumentError("cannot be in per_row, and be the tokens or in per_token too.", path)
    is_packed = SEQ_LENGTHS in td
    if is_packed:
        record = record_of(td)
        rows |= set(map(tuple, record.get("per_row", ()))) - tokens
        tokens |= set(map(tuple, record.get("per_token", ()))) - rows
    is_evidence = is_packed or (lengths != lengths[:1]).any()
    found: list[Key] = []
    for path, column in columns.items():
        if path in rows or path[0] in (SEQ_LENGTHS, SEQ_PARTS):
            continue
        fits = path == main or _fits(column, lengths)
        if path == main or path in tokens or to_key(path) in _NAMES:
            if not fits:
                raise BatchError(
                    f"entry {to_key(path)!r} must be as long as {key!r} in every row, and hold "
                    "numbers. If it does not have one item a token, name it in per_row=."
                )
        elif not (fits and len(lengths)):
            continue
        elif not (is_evidence or _is_labels(path, column)):
            raise BatchError(
                f"is as long as {key!r}, but with {lengths[0]} tokens in every row that may be "
                "chance. Name it in per_token= if it has one item a token, or else in per_row=.",
                path,
            )
        found.append(to_key(path))
    return found


def token_lengths(td: TensorCollection, key: Key) -> Ints:
    """The size of each row's first dim."""
    if not isinstance(td, TensorCollection) or td.batch_dims != 1:
        came = list(td.batch_size) if isinstance(td, TensorCollection) else type(td).__name__
        raise EntryTypeError(f"expected a container with one batch dim, got {came}.")
    lengths = _lengths(TensorCollection.column(td, key))
    if lengths is None:
        raise EntryTypeError("must hold a sequence of numbers in each row.", require_path(key))
    return lengths


def record_of(packs: TensorCollection) -> Mapping[str, Any]:
    """What `pack` decided. Packs from elsewhere have no record."""
    spec = TensorCollection.spec(packs, SEQ_LENGTHS)
    return {} if spec is None else spec.source.get("pack", {})


def _paths(td: TensorCollection, keys: Iterable[Key]) -> set[Path]:
    """The leaves under some keys."""
    paths = set()
    for key in [keys] if isinstance(keys, str) else keys:
        path, entry = require_path(key), TensorCollection.get(td, key, None)
        if isinstance(entry, TensorCollection):
            inner = TensorCollection.keys(entry, include_nested=True, leaves_only=True)
            paths |= {path + require_path(name) for name in inner}
        else:
            TensorCollection.column(td, key)  # A misspelt key raises.
            paths.add(path)
    return paths


def _lengths(column: Column) -> Ints | None:
    """None unless the rows are sequences whose items have one shape."""
    if column.dtype is None or not column.follows_rows or len(column.batch_size) != 1:
        return None
    sizes: Ints = column.sizes.numpy()
    if sizes.shape[1] > 1:
        items = sizes[sizes[:, 0] > 0, 1:]
        if (items != items[:1]).any():
            return None
    return sizes[:, 0] if sizes.shape[1] else None


def _fits(column: Column, lengths: Ints) -> bool:
    own = _lengths(column)
    return own is not None and np.array_equal(own, lengths)


def _is_labels(path: Path, column: Column) -> bool:
    return to_key(path) in _LABELS and not (column.dtype and column.dtype.is_floating_point)
