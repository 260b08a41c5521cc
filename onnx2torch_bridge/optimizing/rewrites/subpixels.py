"""A transposed convolution as an ordinary one, with channels for each position within a stride.

oneDNN's own kernel takes about three times as long.
"""

from dataclasses import replace as changed
from math import prod

from ..backends import onednn
from ..graph import Region, become, insert, nodes_calling
from ..kernels.convolution import Convolution
from ..kernels.subpixels import SpreadChannels


def untranspose_convolutions(region: Region) -> None:
    for node in nodes_calling(region, Convolution):
        layer = node.target
        if len(node.args) == 1 and layer.is_transposed and _splits_evenly(layer):
            pairs = zip(layer.padding, layer.output_padding, strict=True)
            margins = tuple((pad, pad - extra) for pad, extra in pairs)
            blocks = insert(node, _ordinary(layer), *node.args)
            become(node, SpreadChannels(layer.stride, margins), blocks)


def _splits_evenly(layer: Convolution) -> bool:
    """Filling a kernel up with zeros would not do, since they would spread a NaN."""
    axes = zip(layer.kernel, layer.stride, layer.padding, layer.output_padding or (), strict=True)
    return (
        prod((*layer.dilation, layer.groups)) == 1
        and all(size % step == 0 and extra <= pad for size, step, pad, extra in axes)
        and len(layer.kernel) <= 2
        and onednn.supports(layer.weight, layer.weight)
        and layer.is_finite
    )


def _ordinary(layer: Convolution) -> Convolution:
    taps = [size // step for size, step in zip(layer.kernel, layer.stride, strict=True)]
    split = [size for pair in zip(taps, layer.stride, strict=True) for size in pair]
    tap_axes = list(range(2, 2 + len(split), 2))
    weight = layer.weight.reshape(*layer.weight.shape[:2], *split).flip(tap_axes)
    weight = weight.permute(*(axis + 1 for axis in tap_axes), 1, 0, *tap_axes)
    return changed(
        layer,
        weight=weight.flatten(0, len(taps)),
        bias=None if layer.bias is None else layer.bias.repeat(prod(layer.stride)),
        stride=(1,) * len(taps),
        padding=tuple(count - 1 for count in taps),
        output_padding=None,
    )
