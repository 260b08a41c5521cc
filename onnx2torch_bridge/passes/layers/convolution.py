"""Conv and ConvTranspose as torch.nn's layers, with a pad or a crop for what those cannot do."""

from typing import Any

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Constant, Rewrite, input_at, rank
from ...ir_tools.wrappers import build_wrapper
from ...ops.base import BRIDGE
from ...ops.nn.convolution import Conv, ConvTranspose
from ...ops.nn.kernel_faults import needs_row_major
from ...ops.nn.windows import Window
from .recognition import is_weight, layer_rule


@layer_rule("Conv", "ConvTranspose")
def _convolution(node: ir.Node) -> None:
    x, weight, bias = node.inputs[0], node.inputs[1], input_at(node, 2)
    if not is_weight(weight) or not (bias is None or is_weight(bias, rank=1)):
        return
    conv = build_wrapper(node)
    assert isinstance(conv, Conv | ConvTranspose)
    try:
        window = conv.window_of(weight.tensor)
        transposed = conv.transpose(window) if isinstance(conv, ConvTranspose) else None
    except ValueError:
        return
    rows, columns = weight.tensor.shape[:2]
    channels = (rows, columns * conv.group) if transposed else (columns * conv.group, rows)
    if rows % conv.group or rank(x) not in (None, window.rank + 2):
        return
    if isinstance(bias, Constant) and bias.tensor.numel() != channels[1]:
        return

    rewrite = Rewrite(node)

    def add_layer(source: ir.Value | None, **padding: Any) -> ir.Value:
        return rewrite.add(
            f"{node.op_type}{window.rank}d",
            *(source, weight, bias),
            domain=STOCK,
            in_channels=channels[0],
            out_channels=channels[1],
            kernel_size=window.kernel,
            stride=window.strides,
            dilation=window.dilations,
            groups=conv.group,
            bias=bias is not None,
            **padding,
        )

    if transposed is None:
        if window.even_padding is None:
            x = rewrite.add("ConvPad", x, domain=BRIDGE, **_geometry(node, window))
        if needs_row_major(window.strides, channels[0]) and not _is_wide(node.outputs[0]):
            x = rewrite.add("RowMajor", x, domain=BRIDGE)
        y = add_layer(x, padding=window.even_padding)
    elif exact := transposed.torch_padding():
        y = add_layer(x, padding=exact[0], output_padding=exact[1])
    else:
        full = add_layer(x, output_padding=transposed.output_padding)
        filling = bias if transposed.may_grow() else None
        y = rewrite.add("ConvCrop", full, filling, domain=BRIDGE, **_geometry(node, window))
    rewrite.replace(y)


def _is_wide(value: ir.Value) -> bool:
    # Inferred sizes can be one too large.
    width = None if value.shape is None else value.shape[-1]
    return isinstance(width, int) and width > 2


def _geometry(node: ir.Node, window: Window) -> dict[str, Any]:
    """The node's attributes as the file gives them, so that export can put them back."""
    given = {name: each.value for name, each in node.attributes.items() if name != "group"}
    return given | {"kernel_shape": window.kernel}
