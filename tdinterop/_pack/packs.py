"""`pack` and `unpack`."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from tdinterop._collection import TensorCollection
from tdinterop._entries.ragged.items import Ints
from tdinterop._entries.spec import Spec
from tdinterop._errors import ArgumentError, BatchError, require_path
from tdinterop._keys import Key, to_key
from tdinterop._pack.parts import Cutting, Joining
from tdinterop._pack.per_token import SEQ_LENGTHS, find_per_token, record_of, token_lengths
from tdinterop._pack.strategies import best_fit, in_order
from tdinterop._plans.devices import CPU, upload
from tdinterop._tensordict import TensorDict

_STRATEGIES = {"best_fit": best_fit, "in_order": in_order}


def pack(
    td: TensorCollection,
    max_length: int,
    *,
    key: Key = "input_ids",
    strategy: Literal["best_fit", "in_order"] = "best_fit",
    overflow: Literal["raise", "truncate", "split"] = "raise",
    per_token: Iterable[Key] = (),
    per_row: Iterable[Key] = (),
) -> TensorDict:
    """Join rows of tokens into packs, so that a batch needs little or no padding.

    Entries with one item a token are joined alike, and "seq_lengths" has the lengths of each
    pack's parts. Other entries have one item a part. `unpack` gives the rows back.

    Args:
        td: Rows with no padding, and one batch dim.
        max_length: The most tokens in a pack.
        key: The tokens.
        strategy: "best_fit" leaves the least room. "in_order" keeps the rows' order.
        overflow: For a longer row, "truncate" keeps its first tokens. "split" cuts it into parts,
            each of which has all its other entries.
        per_token: Entries that have one item a token, where `find_per_token` cannot tell.
        per_row: Entries that do not, whatever their lengths.

    Returns:
        The packs. They may share memory with the rows.

    Raises:
        RuntimeError: If a row is too long or is padded, or an entry must be named.
        KeyError: If a key is missing.
        TypeError: If `td` is no container with one batch dim, or the tokens are no sequences.
        ValueError: If `max_length` is not positive, or an option is none of its choices.

    Examples:
        >>> td = TensorDict(input_ids=[[1], [2, 3, 4], [5, 6]], text=list("abc"), batch_size=[3])
        >>> packs = pack(td, 4)
        >>> packs["input_ids"].tolist(), packs["seq_lengths"].tolist(), packs["text"]
        ([[2, 3, 4, 1], [5, 6]], [[3, 1], [2]], [['b', 'a'], ['c']])
    """
    if strategy not in _STRATEGIES:
        raise ArgumentError(f"expected strategy='best_fit' or 'in_order', got {strategy!r}.")
    if overflow not in ("raise", "truncate", "split"):
        raise ArgumentError(f"expected overflow='raise', 'truncate' or 'split', got {overflow!r}.")
    if isinstance(max_length, bool) or operator.index(max_length) < 1:
        raise ArgumentError(f"expected a positive max_length, got {max_length}.")
    lengths = token_lengths(td, key)
    if SEQ_LENGTHS in td:
        raise BatchError("says that these are packs already. Use unpack() first.", (SEQ_LENGTHS,))
    keys = find_per_token(td, key, per_token=per_token, per_row=per_row)
    if "attention_mask" in keys and not TensorCollection.column(td, "attention_mask").values.all():  # type: ignore[union-attr]
        raise BatchError(
            "shows padding, which would fill the packs. Tokenize with no padding, or use "
            "RaggedTensor.from_padded.",
            ("attention_mask",),
        )
    if overflow == "raise" and lengths.max(initial=0) > max_length:
        raise BatchError(
            f"has {lengths.max()} tokens in row {lengths.argmax()}, but max_length is "
            f"{max_length}. Raise it, or pass overflow='truncate' or 'split'.",
            require_path(key),
        )
    rows, steps, sizes = _cut_long_rows(lengths, max_length)
    kept = np.flatnonzero(steps == 0) if overflow == "truncate" else np.arange(len(rows))
    order, counts = _STRATEGIES[strategy](sizes[kept], max_length)
    pieces = kept[order]
    is_unchanged = np.array_equal(pieces, np.arange(len(lengths))) and len(rows) == len(lengths)
    joining = Joining(
        counts=torch.from_numpy(counts),
        lengths=torch.from_numpy(sizes[pieces]),
        per_token=[require_path(name) for name in keys],
        rows=None if is_unchanged else torch.from_numpy(rows[pieces]),
        pieces=torch.from_numpy(pieces),
        piece_lengths=torch.from_numpy(sizes),
    )
    parts = joining.group(upload(joining.lengths, td.device or CPU))
    return joining.join(td).set(SEQ_LENGTHS, parts, spec=_record(td, key, keys))


def unpack(packs: TensorCollection) -> Any:
    """The rows of some packs, pack after pack, with their kinds, specs, nulls and class.

    An entry that was added to the packs needs one item a token, or one a part.

    Args:
        packs: What `pack` made, or any selection of its rows. Packs from elsewhere need
            "input_ids" and "seq_lengths".

    Returns:
        A row for each part. The rows may share memory with the packs.

    Raises:
        KeyError: If the tokens or "seq_lengths" are missing.
        RuntimeError: If the lengths do not add up to a pack's tokens, or an entry has neither one
            item a token nor one a part.

    Examples:
        >>> td = TensorDict(input_ids=[[1], [2, 3, 4], [5, 6]], text=list("abc"), batch_size=[3])
        >>> unpack(pack(td, 4))["text"]
        ['b', 'a', 'c']
    """
    if isinstance(packs, TensorCollection) and not packs.batch_dims:
        packs = TensorCollection.unsqueeze(packs, 0)
    counts = token_lengths(packs, SEQ_LENGTHS)
    record = record_of(packs)
    key = to_key(tuple(record.get("key", ["input_ids"])))
    lengths = TensorCollection.column(packs, SEQ_LENGTHS).values.cpu().long()  # type: ignore[union-attr]
    cutting = Cutting(
        counts=torch.from_numpy(counts),
        lengths=lengths,
        per_token=[require_path(name) for name in find_per_token(packs, key)],
        dense=[tuple(path) for path in record.get("dense", ())],
    )
    if (lengths < 0).any() or (cutting.totals(lengths).numpy() != token_lengths(packs, key)).any():
        raise BatchError(
            f"must add up to the length of {key!r} in every pack. Unpack before padding or "
            "cutting the tokens.",
            (SEQ_LENGTHS,),
        )
    return cutting.cut(TensorCollection.exclude(packs, SEQ_LENGTHS))


def _cut_long_rows(lengths: Ints, room: int) -> tuple[Ints, Ints, Ints]:
    """For each piece: its row, how many pieces of that row come before it, and its length."""
    counts = np.maximum(-(-lengths // room), 1)
    rows = np.arange(len(lengths)).repeat(counts)
    steps = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return rows, steps, np.minimum(lengths[rows] - steps * room, room)


def _record(td: TensorCollection, key: Key, per_token: list[Key]) -> Spec:
    """What was decided on all the rows, so that no batch of packs has to be judged alone."""
    leaves = TensorCollection.keys(td, include_nested=True, leaves_only=True)
    groups = {
        "per_token": per_token,
        "per_row": [name for name in leaves if name not in per_token],
        "dense": [name for name in per_token if not TensorCollection.column(td, name).is_ragged],
    }
    record = {
        group: sorted(list(require_path(name)) for name in names) for group, names in groups.items()
    }
    return Spec(source={"pack": {"key": list(require_path(key)), **record}})
