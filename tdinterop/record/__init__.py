"""Module attributes that keep the recent history of a tensor or of a whole container."""

from tdinterop.record._curves import (
    extrap_expdecay,
    extrap_expratedecay,
    extrap_linear_backward,
    extrap_linear_forward,
    extrap_nearest,
    extrap_neighbors,
    extrap_next,
    extrap_previous,
    interp_expdecay,
    interp_expratedecay,
    interp_linear,
    interp_nearest,
    interp_next,
    interp_previous,
)
from tdinterop.record._record import RecordTensor
from tdinterop.record._shaped import ShapedTensor

__all__ = [
    "RecordTensor",
    "ShapedTensor",
    "extrap_expdecay",
    "extrap_expratedecay",
    "extrap_linear_backward",
    "extrap_linear_forward",
    "extrap_nearest",
    "extrap_neighbors",
    "extrap_next",
    "extrap_previous",
    "interp_expdecay",
    "interp_expratedecay",
    "interp_linear",
    "interp_nearest",
    "interp_next",
    "interp_previous",
]
