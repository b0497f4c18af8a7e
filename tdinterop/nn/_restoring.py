"""Whether a checkpoint fits a module that holds a container. Nothing is changed here."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Parameter

from tdinterop._entries.layout import SIZES, SUBCLASS, counts, tidy
from tdinterop._errors import BatchError, KeysDifferError, listing
from tdinterop._keys import to_key
from tdinterop.nn._contents import Contents, from_bytes


def read_contents(state: object, own: Contents) -> Contents:
    """The contents in a state dict's tensor; `own` itself if they are the same."""
    if not isinstance(state, Tensor) or state.dtype != torch.uint8:
        came = state.dtype if isinstance(state, Tensor) else type(state).__name__
        raise BatchError(f"expected its extra state as uint8, got {came}. Cast only the floats.")
    text = state.cpu().numpy().tobytes()
    if text == own.to_bytes():
        return own
    try:
        saved = from_bytes(text, own)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise BatchError(f"its extra state cannot be read: {error}") from error
    return own if _meaning(saved) == _meaning(own) else saved


def _meaning(contents: Contents) -> bytes:
    """All but the precision of empty floats, which like that of any float is the module's own."""
    empty = {
        name: (
            torch.float32 if dtype.is_floating_point and name not in contents.exact else dtype,
            size,
        )
        for name, (dtype, size) in contents.empty.items()
    }
    return dataclasses.replace(contents, empty=empty).to_bytes()


def check_fit(
    own: Contents, live: Mapping[str, Tensor], saved: Contents, given: Mapping[str, Tensor]
) -> None:
    """Refuse unless the tensors that are `given` make the saved container, of the same entries.

    A module with no entry takes any.
    """
    if own.paths() and set(own.paths()) != set(saved.paths()):
        mine, theirs = (listing(map(to_key, each.paths())) for each in (own, saved))
        raise KeysDifferError(
            f"expected the keys {mine}, got {theirs}. To take the saved ones, build it from an "
            "empty TensorDict()."
        )
    for name, old in live.items():
        if isinstance(old, Parameter) and not (name in given and saved.is_trainable(name)):
            raise BatchError(f"{name!r} is a parameter here, and was saved as something else.")
        if name in given and not _may_replace(own, saved, name, old, given[name]):
            raise BatchError(
                f"expected the shape {list(old.shape)} for {name!r}, got {list(given[name].shape)}."
            )
    known = dict(given)
    for values, layout in saved.ragged.items():
        if given[layout].is_meta:
            known[layout] = torch.zeros_like(given[layout], device="cpu")
        else:
            _check_layout(values, given[values], given[layout].cpu())
    try:
        saved.check(known.__getitem__)
    except (AttributeError, LookupError, TypeError) as error:
        raise BatchError(f"its extra state does not fit its tensors: {error!r}") from error


def _may_replace(own: Contents, saved: Contents, name: str, old: Tensor, new: Tensor) -> bool:
    """An optimizer holds a parameter. A buffer may have other rows, if each keeps its shape."""
    if old.shape == new.shape or isinstance(old, Parameter):
        return old.shape == new.shape
    if name in own.ragged or name in own.ragged.values():
        return True
    before, after = own.manifest["batch_size"], saved.manifest["batch_size"]
    return before != after and old.shape[len(before) :] == new.shape[len(after) :]


def _check_layout(name: str, values: Tensor, layout: Tensor) -> None:
    is_table = layout.dtype == torch.int64 and layout.ndim > 0 and layout.shape[-1] > SIZES
    if not (
        is_table
        and bool((layout[..., SUBCLASS:] >= 0).all())
        and torch.equal(layout, tidy(layout))
        and values.shape == (int(counts(layout).sum()),)
    ):
        raise BatchError(f"expected a layout whose rows follow each other in {name!r}.")
