"""Coordinates for the whole batch, such as latitudes, whose places pair by position."""

from __future__ import annotations

import torch

from tdinterop._entries.base import Leaf
from tdinterop._entries.dense import kind
from tdinterop._entries.equality import same_object, same_tensor
from tdinterop._entries.flattening import flat, values_of
from tdinterop._entries.spec import Spec
from tdinterop._errors import warn
from tdinterop._torch_private import is_readable


def warn_if_other_grid(spec: Spec | None, own: Leaf, other: Leaf, *, only_reordered: bool) -> None:
    """Warn if `own` is the coordinate of one dim, and `other` has other places or another order."""
    if spec is None or spec.role == "data" or spec.dims is None or len(spec.dims) != 1:
        return
    if torch.compiler.is_compiling() or not (kind(own)._whole and kind(other)._whole):
        return
    mine, theirs = values_of(own), values_of(other)
    if mine is None and theirs is None:
        places = [kind(own)._item(), kind(other)._item()]
    elif mine is not None and theirs is not None and is_readable(mine) and is_readable(theirs):
        if same_tensor(mine, theirs):
            return
        places = [flat(own).tolist(), flat(other).tolist()]
    else:
        return
    if not all(isinstance(each, list) for each in places) or same_object(*places):
        return
    if not only_reordered or same_object(*[sorted(map(repr, each)) for each in places]):
        warn(
            f"the coordinates of {spec.dims[0]!r} differ, {places[0]!r:.40} and {places[1]!r:.40}, "
            "and values pair by position. Sort them alike, or exclude() the coordinate."
        )
