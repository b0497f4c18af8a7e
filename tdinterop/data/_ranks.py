"""Finding a Loader's rank, and noticing when the ranks do not shuffle the same data alike."""

from __future__ import annotations

import collections
import os

import torch.distributed as dist

from tdinterop._errors import ArgumentError, warn
from tdinterop._torch_private import default_store

_loaders: collections.Counter[object] = collections.Counter()


def find_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Those that were given, or else torch.distributed's."""
    if rank is not None and world_size is not None:
        return rank, world_size
    return (dist.get_rank(), dist.get_world_size()) if _is_distributed() else (0, 1)


def check_ranks(rank: int | None, world_size: int | None) -> tuple[int | None, int | None]:
    """The arguments as they are kept: both, or neither."""
    if rank is None and world_size == 1:
        return 0, 1
    if (rank is None) != (world_size is None):
        raise ArgumentError("give both rank and world_size, or neither.")
    if rank is not None and world_size is not None and rank >= world_size:
        raise ArgumentError(f"expected a rank below world_size={world_size}, got {rank}.")
    return rank, world_size


def check_launch() -> None:
    """Warn if a launcher started several processes, and each is about to take every row."""
    if os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1") and not _is_distributed():
        warn(
            "WORLD_SIZE is set, but there is no process group, so this process gets every row. "
            "Call init_process_group() first, or pass rank and world_size."
        )


def _is_distributed() -> bool:
    """Whether there is a default process group."""
    return dist.is_available() and dist.is_initialized()


class Agreement:
    """Compares what the ranks' loaders do, through the group's store, with no wait for them."""

    def __init__(self, settings: tuple[object, ...]) -> None:
        _loaders[settings] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # The store may outlive those.
        self._name = f"tdinterop/loader/{restarts}/{settings}/{_loaders[settings]}"

    def check(self, topic: str, value: object, fix: str) -> None:
        """Warn if another rank has said something else."""
        own = str(value).encode()
        if default_store().compare_set(f"{self._name}/{topic}", "", own) != own:
            warn(f"the ranks' Loaders disagree, so rows are lost and others repeated. {fix}")
