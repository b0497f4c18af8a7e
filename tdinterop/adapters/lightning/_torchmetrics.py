"""A base class for metrics that keep or return containers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

import torch.distributed as dist
import torchmetrics
from lightning_utilities import apply_to_collection

from tdinterop import TensorCollection, find_containers, map_containers


class Metric(torchmetrics.Metric):
    """A torchmetrics Metric whose list states may hold containers, and whose result may be one.

    Such a state follows the metric to its device, and `compute` sees the containers of all ranks.
    A result keeps its shapes, where torchmetrics would squeeze the batch dim out of a single row.

    Examples:
        >>> class Worst(Metric):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.add_state("rows", [], "cat")
        ...     def update(self, batch):
        ...         self.rows.append(batch.detach())
        ...     def compute(self):
        ...         rows = torch.cat(self.rows)
        ...         return rows[rows["loss"].topk(1).indices]
        >>> Worst()(TensorDict(loss=[0.1, 0.9], name=["a", "b"], batch_size=[2]))["name"]
        ['b']
    """

    def __hash__(self) -> int:
        return id(self)  # The stock one hashes the states too, and a container has no hash.

    # torchmetrics has no public hook around any of these three steps.
    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def boxed(*args: Any, **kwargs: Any) -> Any:
            return map_containers(_Box, compute(*args, **kwargs))

        stock = super()._wrap_compute(boxed)

        @functools.wraps(compute)
        def unboxed(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            return apply_to_collection(result, _Box, lambda box: box.container.to(self.device))

        return unboxed

    def _sync_dist(self, *args: Any, process_group: Any = None, **kwargs: Any) -> None:
        own = self._container_states()
        ranks = [own]
        if any(isinstance(state, list) for state in self.metric_state.values()):
            # A rank that has seen no rows does not know which of its lists are for containers.
            group = process_group or self.process_group
            ranks = ranks * dist.get_world_size(group)
            sent = map_containers(lambda rows: TensorCollection.detach(rows).to("cpu"), own)
            dist.all_gather_object(ranks, sent, group)
        names = {name for states in ranks for name in states}
        for name in names:
            setattr(self, name, [])
        super()._sync_dist(*args, process_group=process_group, **kwargs)  # type: ignore[misc]
        for name in names:
            joined = [item for states in ranks for item in states.get(name, ())]
            setattr(self, name, map_containers(lambda rows: rows.to(self.device), joined))

    def _apply(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Self:
        states, before = self._container_states(), self.dtype
        for name in states:
            setattr(self, name, [])
        super()._apply(fn, *args, **kwargs)

        def follow(rows: TensorCollection) -> TensorCollection:
            rows = rows.to(self.device)
            return rows if self.dtype == before else rows.to(self.dtype, floats_only=True)

        for name, state in states.items():
            setattr(self, name, map_containers(follow, state))
        return self

    def _container_states(self) -> dict[str, Any]:
        return {name: state for name, state in self.metric_state.items() if find_containers(state)}


class _Box:
    """Hides a result from torchmetrics' search for tensors. It is a copy, as those become."""

    def __init__(self, container: TensorCollection) -> None:
        self.container = TensorCollection.clone(container)
