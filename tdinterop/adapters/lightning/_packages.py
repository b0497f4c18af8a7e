"""Lightning is published twice, as `lightning.pytorch` and as `pytorch_lightning`.

Each takes only its own classes. The first depends on the second, so both are installed.
"""

from __future__ import annotations

from typing import Any

import lightning.pytorch
import pytorch_lightning

from tdinterop import TensorCollection, map_containers


def package_of(owner: object) -> Any:
    """The package of a Trainer or a LightningModule."""
    is_standalone = isinstance(
        owner, (pytorch_lightning.Trainer, pytorch_lightning.LightningModule)
    )
    return pytorch_lightning if is_standalone else lightning.pytorch


def for_loggers(hyperparameters: Any) -> Any:
    """With a line of text for each container, which a logger could not write."""

    def describe(container: TensorCollection) -> str:
        return f"{type(container).__name__}(batch_size={list(container.batch_size)})"

    return map_containers(describe, hyperparameters)
