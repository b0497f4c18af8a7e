"""How far a Loader has come, as a few numbers from which the rest is derived."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tdinterop._errors import ArgumentError

_VERSION = 1


class Batching(NamedTuple):
    """How rows are dealt into batches. 0 stands for no limit."""

    ranks: int
    batch_size: int
    max_tokens: int
    drop_last: bool


@dataclass
class Stage:
    """Steps of an epoch that were dealt alike. A resume with other ranks starts a new one."""

    batching: Batching
    steps: int = 0


@dataclass
class Position:
    """An epoch, and what of it is done."""

    seed: int
    shuffle: bool
    epoch: int
    # How files are shuffled. An epoch keeps these, though a resumed run may have a cache.
    buffer_rows: int
    whole_units: int
    stages: list[Stage] = field(default_factory=list)

    def dealt_as(self, batching: Batching) -> Position:
        """A copy whose last stage is the one to go on with."""
        stages = [Stage(stage.batching, stage.steps) for stage in self.stages if stage.steps]
        if not stages or stages[-1].batching != batching:
            stages.append(Stage(batching))
        return replace(self, stages=stages)

    def to_state(self, data: int) -> dict[str, Any]:
        """Plain numbers, with the fingerprint of the data."""
        return {
            "version": _VERSION,
            "data": f"{data:016x}",
            "seed": self.seed,
            "shuffle": self.shuffle,
            "epoch": self.epoch,
            "buffer_rows": self.buffer_rows,
            "whole_units": self.whole_units,
            "stages": [[*map(int, s.batching), s.steps] for s in self.stages if s.steps],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], data: int) -> Position:
        """The reverse of `to_state`."""
        try:
            version, saved = state["version"], state["data"]
            if version == _VERSION:
                seed, epoch = state["seed"], state["epoch"]
                buffer_rows, whole_units = state["buffer_rows"], state["whole_units"]
                numbers = [seed, epoch, buffer_rows - 1, whole_units]
                stages = []
                for ranks, size, tokens, drop_last, steps in state["stages"]:
                    numbers += [ranks - 1, size, tokens, size + tokens - 1, steps]
                    stages.append(Stage(Batching(ranks, size, tokens, bool(drop_last)), steps))
                if not all(type(number) is int and number >= 0 for number in numbers):
                    raise ValueError("a count is negative, or no integer")
                shuffle = bool(state["shuffle"])
        except (KeyError, TypeError, ValueError) as error:
            raise ArgumentError(f"expected a Loader's state_dict(), got {error!r}.") from None
        if version != _VERSION:
            raise ArgumentError(f"this state has version {version!r}. Upgrade tdinterop.")
        if saved != f"{data:016x}":
            raise ArgumentError(
                "this state was saved with other data, so its position means nothing here. "
                "To begin an epoch on the new data, call set_epoch() instead."
            )
        return cls(seed, shuffle, epoch, buffer_rows, whole_units, stages)
