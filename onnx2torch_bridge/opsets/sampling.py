"""The first versions of GridSample and RoiAlign."""

import onnx_ir as ir

from ..ir_tools.editing import attribute, set_attribute
from .upgrade import adapter


@adapter("GridSample", before=20)
def _rename_modes(node: ir.Node) -> None:
    mode = attribute(node, "mode")
    if mode in ("bilinear", "bicubic"):
        set_attribute(node, "mode", mode.removeprefix("bi"))


@adapter("RoiAlign", before=16)
def _leave_pixels_unshifted(node: ir.Node) -> None:
    set_attribute(node, "coordinate_transformation_mode", "output_half_pixel")
