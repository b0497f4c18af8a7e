"""Accelerate's collectives and loaders for containers with every kind of entry."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("accelerate"):
    from tdinterop.adapters.accelerate._accelerator import Accelerator
    from tdinterop.adapters.accelerate._gathering import gather, gather_for_metrics

__all__ = ["Accelerator", "gather", "gather_for_metrics"]
