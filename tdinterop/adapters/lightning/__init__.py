"""Containers under Lightning, by either of its names, and Fabric, with every kind of entry."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("lightning"):
    from tdinterop.adapters.lightning._data import DataModule
    from tdinterop.adapters.lightning._fabric import Fabric
    from tdinterop.adapters.lightning._hooks import BatchHooks
    from tdinterop.adapters.lightning._predict import predict
    from tdinterop.adapters.lightning._torchmetrics import Metric

__all__ = ["BatchHooks", "DataModule", "Fabric", "Metric", "predict"]
