"""Telling when Ray or Dask is the caller. They treat a container as any mapping or pickle."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

import torch

_ENGINES = ("ray.", "dask.local.", "dask.multiprocessing.", "distributed.protocol.")
_PICKLERS = ("tdinterop.", "pickle.", "cloudpickle.", "ray.cloudpickle.")


def _callers() -> Iterator[str]:
    """The module of each frame with a dot after it, from the inside out."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield f"{frame.f_globals.get('__name__')}."
        frame = frame.f_back


def is_pickled_for_a_task() -> bool:
    """Whether Ray or Dask has called pickle. A user's own call, even in a task, may be stored."""
    return next((n for n in _callers() if not n.startswith(_PICKLERS)), "").startswith(_ENGINES)


def is_read_by_ray_data() -> bool:
    """Whether Ray Data has called this method, to take the bare arrays out of a mapping."""
    if torch.compiler.is_compiling() or "ray.data" not in sys.modules:
        return False
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("ray.data.")


def is_collating_for_ray_data() -> bool:
    """Whether this runs as the `collate_fn` of Ray Data, which hands it whole columns."""
    if torch.compiler.is_compiling() or "ray.data" not in sys.modules:
        return False
    return any(name.startswith("ray.data._internal.block_batching.") for name in _callers())
