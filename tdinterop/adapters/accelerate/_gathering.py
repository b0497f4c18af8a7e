"""Gathering, with any Accelerator."""

from __future__ import annotations

from typing import TypeVar

import accelerate
import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard

from tdinterop import TensorCollection, cat, distributed
from tdinterop.adapters.accelerate._flatten import flatten, has_container, unflatten
from tdinterop.adapters.accelerate._remainder import (
    StepRows,
    find_step_rows,
    repeats_a_whole_batch,
    sampler_shard,
)

_T = TypeVar("_T")
_Parts = list[TensorCollection]
_GOING, _LAST, _DONE = range(3)


def gather(accelerator: accelerate.Accelerator, batch: _T) -> _T:
    """Every process's rows as one detached container, in the order of the processes.

    Args:
        accelerator: Any Accelerator, such as a stock one that a library made.
        batch: A container, or a tuple, list or mapping with containers in it. A container with no
            batch dims counts as one row. Anything else goes to `accelerator.gather`.

    Raises:
        RuntimeError: If the processes' containers cannot be joined, as when their keys differ.

    Examples:
        >>> import accelerate
        >>> batch = TensorDict(name=["a", "b"], batch_size=[2])
        >>> gather(accelerate.Accelerator(cpu=True), batch)["name"]
        ['a', 'b']
    """
    if not has_container(batch):
        return accelerator.gather(batch)  # type: ignore[no-any-return]
    parts, layout = flatten(batch)
    return unflatten(_gather(accelerator, parts), layout)  # type: ignore[no-any-return]


def gather_for_metrics(accelerator: accelerate.Accelerator, batch: _T) -> _T:
    """Like `gather`, less the rows that the running loader repeated to fill its last step.

    Args:
        accelerator: Any Accelerator, such as a stock one that a library made.
        batch: A container with a row for each row of the loader's batch, or a tuple, list or
            mapping with such containers in it. Anything else goes to the accelerator's method.

    Raises:
        RuntimeError: If it cannot tell which rows are repeats, as after filtering the last batch,
            or if the processes fall out of step with `even_batches=False`.

    Examples:
        >>> import accelerate
        >>> stock = accelerate.Accelerator(cpu=True)
        >>> data = TensorDict(name=["a", "b", "c"], batch_size=[3])
        >>> loader = stock.prepare(torch.utils.data.DataLoader(data, batch_size=2))
        >>> [gather_for_metrics(stock, batch)["name"] for batch in loader]
        [['a', 'b'], ['c']]
    """
    if not has_container(batch):
        return accelerator.gather_for_metrics(batch)  # type: ignore[no-any-return]
    parts, layout = flatten(batch)
    return unflatten(_gather_once(accelerator, parts), layout)  # type: ignore[no-any-return]


def gather_tensors(accelerator: accelerate.Accelerator, tensors: _T) -> _T:
    """`gather` for plain tensors, of which the processes may hold different numbers of rows."""
    parts, layout = flatten(tensors)
    return unflatten(_gather(accelerator, parts), layout)  # type: ignore[no-any-return]


def _gather(accelerator: accelerate.Accelerator, parts: _Parts) -> _Parts:
    if accelerator.num_processes == 1:
        return [TensorCollection.detach(_with_rows(part)) for part in parts]
    return [distributed.all_gather(part) for part in parts]


def _gather_once(accelerator: accelerate.Accelerator, parts: _Parts) -> _Parts:
    loader = accelerator.gradient_state.active_dataloader
    if loader is None or accelerator.num_processes == 1:
        return _gather(accelerator, parts)
    shard = sampler_shard(loader)
    if shard is not None and not shard.even_batches:
        return _gather_uneven(accelerator, parts, loader)
    if shard is not None and not shard.drop_last and loader.num_workers > 1 and not loader.in_order:
        raise RuntimeError(
            "gather_for_metrics cannot tell which batch holds the repeated rows when the loader "
            "has in_order=False. Drop that option, or use dispatch_batches=True."
        )
    if repeats_a_whole_batch(loader):
        return _gather(accelerator, _emptied(parts))
    step = find_step_rows(loader, accelerator.num_processes)
    gathered = _gather(accelerator, parts)
    if step is None:
        return gathered
    return [_trim(out, step, part) for out, part in zip(gathered, parts, strict=True)]


def _trim(gathered: TensorCollection, step: StepRows, own: TensorCollection) -> TensorCollection:
    if len(gathered) == step.total:
        return gathered[: step.real]
    if not own.batch_size:  # One value a process, such as a loss.
        return gathered
    raise RuntimeError(
        f"gather_for_metrics expected the {step.total} rows of this step, of which "
        f"{step.total - step.real} are repeats, got {len(gathered)} with the keys "
        f"{list(gathered.keys())}. Filter rows after gathering, or use gather()."
    )


def _gather_uneven(
    accelerator: accelerate.Accelerator, parts: _Parts, loader: DataLoaderShard
) -> _Parts:
    """With `even_batches=False` some processes may have a step fewer, and must join it now."""
    shard = sampler_shard(loader)
    if _leaves_a_process_idle(shard):
        raise _out_of_step("a process has no batch at all")
    states = _states(accelerator, _LAST if loader.end_of_dataloader else _GOING)
    gathered = _gather(accelerator, parts)
    if not loader.end_of_dataloader or _GOING not in states:
        return gathered
    _states(accelerator, _DONE)
    rest = _gather(accelerator, _emptied(parts))
    return [cat(pair, uneven="ragged") for pair in zip(gathered, rest, strict=True)]


def _leaves_a_process_idle(shard: BatchSamplerShard) -> bool:
    batches = shard.batch_sampler
    if not shard.split_batches:
        return bool(len(batches) < shard.num_processes)
    others = shard.batch_size - shard.batch_size // shard.num_processes
    return hasattr(batches, "sampler") and len(batches.sampler) <= others


def _states(accelerator: accelerate.Accelerator, own: int) -> list[int]:
    states: list[int] = accelerator.gather(torch.tensor([own], device=accelerator.device)).tolist()
    if _DONE in states and _GOING in states:
        raise _out_of_step("some processes have a step fewer, which allows only one call a step")
    return states


def _out_of_step(reason: str) -> RuntimeError:
    return RuntimeError(
        f"gather_for_metrics with even_batches=False: {reason}. Gather everything in one call, "
        "gather after the loop, or set even_batches=True."
    )


def _with_rows(part: TensorCollection) -> TensorCollection:
    return part if part.batch_size else TensorCollection.unsqueeze(part, 0)


def _emptied(parts: _Parts) -> _Parts:
    return [_with_rows(part)[:0] for part in parts]
