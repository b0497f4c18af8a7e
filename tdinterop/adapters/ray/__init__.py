"""Containers in Ray Data, Ray Train and Ray's object store.

Nothing here starts or configures Ray, so call `ray.init` first, also for the examples.
"""

from tdinterop.adapters._extras import needs_extra

with needs_extra("ray"):
    from tdinterop.adapters.ray._batches import from_ray, iter_batches
    from tdinterop.adapters.ray._datasets import to_ray, write_dataset
    from tdinterop.adapters.ray._mapping import map_batches
    from tdinterop.adapters.ray._store import shared

__all__ = ["from_ray", "iter_batches", "map_batches", "shared", "to_ray", "write_dataset"]
