"""New values and joined rows that lose nothing else that is known of an entry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from tdinterop import TensorCollection, cat, lazy_stack


def replace_values(
    container: TensorCollection,
    key: Any,
    value: Any,
    reshape_mask: Callable[[Any], Any] = lambda mask: mask,
) -> None:
    """Assign, and keep the spec and the nulls. `reshape_mask` follows a change of shape."""
    rows = TensorCollection.valid(container, key, per="row")
    items = TensorCollection.valid(container, key, per="item")
    masks = [] if rows.all() else [rows]
    # The items of a null row are null too, which needs no mask of its own.
    shown = items[rows] if masks else items
    if not (shown if isinstance(shown, Tensor) else shown.padded(True)).all():
        masks.append(reshape_mask(items))
    spec = TensorCollection.spec(container, key)
    TensorCollection.set(container, key, value, spec=spec, valid=tuple(masks) or None)


def with_type_of(values: Tensor, like: Tensor) -> Tensor:
    """`values` with the subclass and metadata of `like`, which torch's functions drop."""
    if type(like) in (Tensor, Parameter):
        return values
    result = values.as_subclass(type(like))
    vars(result).update(vars(like))
    return result


def join_rows(batches: Sequence[TensorCollection]) -> TensorCollection:
    """`cat`, except that batches padded to different lengths give ragged rows."""
    try:
        return cat(batches)
    except RuntimeError:  # Any other mismatch raises again.
        joined: TensorCollection = lazy_stack([row for batch in batches for row in batch])
        joined.names = batches[0].names
        return joined
