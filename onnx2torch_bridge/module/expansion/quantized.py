"""A layer with packed weights as MatMulNBits."""

from typing import Any

from ...ops.base import MICROSOFT
from ...ops.quantized.packed_linear import PACKED_TENSORS, PackedLinear
from .table import Operators, expands


@expands(PackedLinear)
def _packed_linear(out: Operators, layer: PackedLinear, x: Any) -> Any:
    *packed, bias = (out.weight(getattr(layer, name)) for name in PACKED_TENSORS)
    attributes = layer.product.keywords() | {"bits": layer.bits}
    if bias is None or out.source != "Add":
        return out.add("MatMulNBits", x, *packed, bias, domain=MICROSOFT, **attributes)
    return out.add("Add", out.add("MatMulNBits", x, *packed, domain=MICROSOFT, **attributes), bias)
