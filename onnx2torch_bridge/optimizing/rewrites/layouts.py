"""The kernels here choose their own memory layout, and leave images with their channels last."""

from torch import fx, nn

from ...ops.interface import Copy
from ...ops.nn.convolution import ChannelsLast, Conv, RowMajor
from ...ops.nn.kernel_faults import loses_digits_with_channels_last
from ..graph import Region, calls, insert, nodes_calling, replace
from ..kernels.base import channels_first


def drop_layout_steps(region: Region) -> None:
    """Results are copied and laid out when they are released."""
    for node in nodes_calling(region, ChannelsLast, RowMajor, Copy):
        if calls(node, ChannelsLast) or all(user.op == "output" for user in node.users):
            replace(node, node.args[0])


def restore_layouts(region: Region) -> None:
    """For torch's own kernels that are not always right with channels last."""
    for node in region.nodes:
        is_convolution = isinstance(node.target, Conv | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        is_faulty = is_convolution or loses_digits_with_channels_last(type(node.target).__name__)
        if is_faulty and isinstance(node.args[0], fx.Node):
            node.update_arg(0, insert(node, channels_first, node.args[0]))
