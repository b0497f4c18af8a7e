"""Datasets, DataArrays and DataTrees to containers and back, as channels, and as time windows."""

from tdinterop.adapters._extras import needs_extra

with needs_extra("xarray"):
    from tdinterop.adapters.xarray._channels import Channels
    from tdinterop.adapters.xarray._export import to_xarray
    from tdinterop.adapters.xarray._import import from_xarray
    from tdinterop.adapters.xarray._windows import Windows

__all__ = ["Channels", "Windows", "from_xarray", "to_xarray"]
