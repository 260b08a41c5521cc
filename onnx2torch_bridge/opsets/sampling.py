"""The first versions of GridSample and RoiAlign."""

import onnx_ir as ir

from ..ir_tools.editing import (
    attribute,
    rank,
    set_attribute,
)
from .downgrade import Inexpressible, downgrade
from .upgrade import adapter


@adapter("GridSample", before=20)
def _rename_modes(node: ir.Node) -> None:
    mode = attribute(node, "mode")
    if mode in ("bilinear", "bicubic"):
        set_attribute(node, "mode", mode.removeprefix("bi"))


@adapter("RoiAlign", before=16)
def _leave_pixels_unshifted(node: ir.Node) -> None:
    set_attribute(node, "coordinate_transformation_mode", "output_half_pixel")


@downgrade("RoiAlign", before=16)
def _require_unshifted_pixels(node: ir.Node) -> None:
    if attribute(node, "coordinate_transformation_mode") != "output_half_pixel":
        raise Inexpressible("it cannot shift by half a pixel")
    del node.attributes["coordinate_transformation_mode"]


@downgrade("GridSample", before=20)
def _name_modes_for_images(node: ir.Node) -> None:
    if rank(node.inputs[0]) not in (None, 4):
        raise Inexpressible("it takes only images")
    mode = attribute(node, "mode", "linear")
    set_attribute(node, "mode", mode if mode == "nearest" else f"bi{mode}")
