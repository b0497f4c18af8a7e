"""Handles in their owner's state dict. docs/record.md gives the format, which must stay."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor, nn

from tdinterop.record._layout import Layout, from_json
from tdinterop.record._storage import LAZY, is_ignored

_HANDLES = "_tdinterop_handles"
_TEMPORAL = {"dt": torch.float64, "duration": torch.float64, "inclusive": torch.bool}
# The fields that each persist flag adds, beside the storage itself.
_FIELDS = {"data": ["pointer"], "constraints": ["constraints"], "temporal": [*_TEMPORAL]}


def enrol(owner: nn.Module, handle: Any, check_only: bool = False) -> None:
    """Put a handle on its owner, in place of any that has its name."""
    old = vars(owner).get(_HANDLES, {}).get(handle.name)
    taken = [name for name in handle.attributes if hasattr(owner, name)]
    if taken and old is None:
        raise ValueError(f"the owner already has {taken}. Use another name than {handle.name!r}.")
    if check_only:
        return
    if _HANDLES not in vars(owner):
        # In front, so that deepcopy comes to the handles before their buffers.
        attributes = {_HANDLES: {}, **vars(owner)}
        vars(owner).clear()
        vars(owner).update(attributes)
        module: Any = owner
        module.register_state_dict_pre_hook(before_save)
        module.register_state_dict_post_hook(after_save)
        module.register_load_state_dict_pre_hook(before_load)
    if old is not None:
        old._storage.move_to(None)
    handle._storage.move_to(owner)
    vars(owner)[_HANDLES][handle.name] = handle


# Pickled modules name these three hooks.


def before_save(owner: nn.Module, *_: Any) -> None:
    """Hide uninitialised tensors, which torch cannot save."""
    for handle in vars(owner)[_HANDLES].values():
        storage = handle._storage
        for table in (storage.buffers, storage.parameters):
            for key in storage.keys:
                if isinstance(table.get(key), LAZY):
                    storage.hidden.append((table, key, table[key]))
                    table[key] = None


def after_save(owner: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Add what is no buffer, as tensors."""
    handles = vars(owner)[_HANDLES].values()
    for handle in handles:
        while handle._storage.hidden:
            table, key, tensor = handle._storage.hidden.pop()
            table[key] = tensor
    for handle in handles:
        storage, stem = handle._storage, f"{prefix}_{handle.name}_"
        for key, live in zip(storage.keys, storage.tensors(), strict=True):
            if not handle._persist["data"]:
                state.pop(prefix + key, None)
            elif prefix + key not in state:
                state[prefix + key] = torch.empty(0, dtype=getattr(live, "dtype", None))
            else:
                storage.is_lent = bool(handle._LEAD)
        if handle._persist["data"] and storage.layout.entries is not None:
            text = json.dumps({"version": 1, **storage.layout.to_json()})
            state[stem + "layout"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        for field in _persisted(handle):
            value, dtype = getattr(handle, field), _TEMPORAL.get(field, torch.int64)
            if field == "constraints":
                state[stem + field] = torch.tensor([*value.items()], dtype=dtype).view(-1, 2)
            else:
                state[stem + field] = torch.tensor(value, dtype=dtype)


def before_load(
    owner: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """Take our fields out of `state`, and give the storage the shape that torch copies into."""
    for handle in vars(owner)[_HANDLES].values():
        storage, stem = handle._storage, f"{prefix}_{handle.name}_"
        missing += [stem + field for field in _persisted(handle) if stem + field not in state]
        names = [*handle.attributes._fields[1:], "layout"]
        fields = {name: state.pop(stem + name) for name in names if stem + name in state}
        keys = [key for key in state if f"{key}/".startswith(stem + "data/")]
        saved = {key.removeprefix(prefix): state.pop(key) for key in keys}
        if not handle._persist["data"]:
            unexpected += keys + [stem + name for name in ("pointer", "layout") if name in fields]
            saved = {}
        elif not saved:
            missing += [prefix + key for key in storage.keys]
        try:
            _prepare(handle, fields, saved)
        except (ValueError, TypeError, RuntimeError) as error:
            errors.append(f"cannot load {prefix}{handle.name}: {error}")
            saved = {}
        if storage.is_lent:
            storage.reclaim()
        if handle._LEAD and metadata.get("assign_to_params_buffers"):
            storage.is_lent, saved = True, {key: tensor.detach() for key, tensor in saved.items()}
        for key, live in zip(storage.keys, storage.tensors(), strict=True):
            if isinstance(live, LAZY):  # torch cannot copy into one.
                storage.put(key, torch.empty(0, dtype=live.dtype, device=live.device))
            if live is not None:
                state[prefix + key] = saved.get(key, storage.get(key))


def _persisted(handle: Any) -> list[str]:
    fields = [field for flag, on in handle._persist.items() if on for field in _FIELDS[flag]]
    return [field for field in fields if field in handle.attributes._fields]


def _prepare(handle: Any, fields: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    """Check everything, then set all but the numbers."""
    constraints = handle.constraints
    if "constraints" in fields:
        constraints = dict(fields["constraints"].tolist())
    timing, slots = {}, None
    if handle._LEAD:
        timing = {n: fields[n].item() if n in fields else getattr(handle, n) for n in _TEMPORAL}
        slots = handle._slots_for(**timing)
    if not saved:
        for dim, size in constraints.items() if "constraints" in fields else ():
            if handle.constraints.get(dim, size) != size:
                handle.reconstrain(dim, size)
        handle._constrain(constraints)
        if timing:
            handle._retime(**timing)
        return
    storage = handle._storage
    layout = _saved_layout(fields.get("layout"), storage.layout)
    keys = layout.keys(storage.stem)
    if saved.keys() != set(keys) or (handle._LEAD and "pointer" not in fields):
        raise ValueError(f"expected {keys} and a record's pointer, got {[*saved, *fields]}.")
    tensors = [saved[key] for key in keys]
    if not all(map(is_ignored, tensors)):
        _check_shapes(handle, layout, tensors, slots, "constraints" in fields, constraints)
    if not (storage.tensors()[0] is None and all(map(is_ignored, tensors))):
        storage.replace([_room(storage.get(key), saved[key]) for key in keys], layout)
    handle._constrain(constraints)
    if timing:
        handle._set_timing(**timing)
        handle._point(int(fields["pointer"]))


def _saved_layout(text: Tensor | None, like: Layout) -> Layout:
    if text is None:
        return Layout()
    data = json.loads(bytes(text.tolist()))
    if data["version"] != 1:
        raise ValueError(f"expected version 1, got {data['version']}. Upgrade tdinterop.")
    return from_json(data, like)


def _check_shapes(
    handle: Any,
    layout: Layout,
    tensors: list[Tensor],
    slots: int | None,
    has_constraints: bool,
    constraints: dict[int, int],
) -> None:
    batch, lead = layout.batch(tensors), handle._LEAD
    if slots is not None and batch[:1] != (slots,):
        raise ValueError(
            f"expected {slots} slots, got storage of shape {list(batch)}. Set the duration that "
            "it had, or save it with persist_temporal=True."
        )
    got = {leaf.path: list(t.shape[lead:]) for leaf, t in zip(layout.leaves, tensors, strict=True)}
    if handle.ignored:
        own, size = layout, list(batch[lead:])
    else:
        own, size = handle._storage.layout, list(handle._size()[lead:])
    for dim, length in constraints.items() if has_constraints or handle.live else ():
        if -len(size) <= dim < len(size):
            size[dim] = length
    expected = {leaf.path: [*size, *leaf.shape] for leaf in own.leaves}
    if got != expected:
        raise ValueError(
            f"expected the shapes {expected.get((), expected)}, got {got.get((), got)}. Empty it "
            "first with `del handle.value` to take the saved ones."
        )


def _room(live: Any, saved: Tensor) -> Tensor:
    """Storage to copy into. Pushes may have promoted the saved dtype, so this does too."""
    if live is None:
        return torch.empty_like(saved)
    is_chosen = isinstance(live, nn.Parameter) or live.dtype in (torch.float16, torch.bfloat16)
    if is_chosen and torch.can_cast(saved.dtype, live.dtype):
        dtype = live.dtype
    elif is_ignored(live) and not (is_ignored(saved) or saved.is_floating_point()):
        dtype = saved.dtype
    else:
        dtype = torch.promote_types(live.dtype, saved.dtype)
    fits = not is_ignored(live) and (live.shape, live.dtype) == (saved.shape, dtype)
    if fits and live.grad_fn is None:
        return live  # type: ignore[no-any-return]
    return torch.empty(saved.shape, dtype=dtype, device=live.device)
