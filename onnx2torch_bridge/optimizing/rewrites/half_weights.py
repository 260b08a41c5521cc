"""Holds float32 weights in 16 bits where that changes none of them."""

import torch

from ..backends import fbgemm
from ..graph import Region, is_constant, nodes_calling
from ..kernels.float_layers import Linear
from ..kernels.half_linear import HalfLinear, in_halves, lossless_scale
from ..weights import repack

_LEAST_WEIGHTS = 1 << 15
"""Fewer stay in the processor's cache as they are."""


def narrow_weights(region: Region) -> None:
    if fbgemm.has_half_product():
        repack(region, nodes_calling(region, Linear), _narrowed)


def _narrowed(layer: Linear) -> HalfLinear | None:
    is_large = is_constant(layer.weight, torch.float32) and layer.weight.numel() >= _LEAST_WEIGHTS
    scale = lossless_scale(layer.weight) if is_large else None
    return in_halves(layer, scale) if scale else None
