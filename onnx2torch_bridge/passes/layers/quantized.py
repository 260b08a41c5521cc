"""MatMulNBits with constant weights as a PackedLinear."""

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Constant, Rewrite, input_at, is_op
from ...ir_tools.naming import Path, path_of_tensor
from ...ir_tools.wrappers import build_wrapper
from ...ops.base import MICROSOFT
from ...ops.quantized.block_quantization import MatMulNBits
from .recognition import CLAIM, are_together, layer_rule


@layer_rule("MatMulNBits", domain=MICROSOFT, scoped=True)
def _packed_linear(node: ir.Node) -> None:
    x, data, scales, zeros, groups, bias = (input_at(node, index) for index in range(6))
    if not (isinstance(data, Constant) and isinstance(scales, Constant) and data.tensor.numel()):
        return
    if not all(isinstance(each, Constant | None) for each in (zeros, groups, bias)):
        return
    # Moving or casting the model would part buffers that two modules held.
    if len(data.uses()) > 1 or len(scales.uses()) > 1:
        return
    op = build_wrapper(node)
    assert isinstance(op, MatMulNBits)
    end = node
    if bias is None and len(node.outputs[0].uses()) == 1:
        ((add, index),) = node.outputs[0].uses()
        if is_op(add, "Add") and are_together(node, add) and _is_bias(add.inputs[1 - index], op):
            end, bias = add, add.inputs[1 - index]
    if bias is not None and not _is_bias(bias, op):
        return
    tables = [
        each.moved(("clone",)) if isinstance(each, Constant) else None for each in (zeros, groups)
    ]
    rewrite = Rewrite(end)
    layer = rewrite.add_node(
        "PackedLinear",
        [x, data, scales, *tables, bias],
        {
            "in_features": op.K,
            "out_features": op.N,
            "bits": op.bits,
            "block_size": op.block_size,
            "accuracy_level": op.accuracy_level,
        },
        domain=STOCK,
    )
    layer.meta[CLAIM] = _owner(data)
    rewrite.replace(layer.outputs[0])


def _is_bias(value: ir.Value | None, op: MatMulNBits) -> bool:
    return isinstance(value, Constant) and value.is_state and value.tensor.shape == (op.N,)


def _owner(data: Constant) -> Path:
    """Quantisers add to the weight's name, as in `qkv_proj.MatMul.weight_Q4`."""
    *path, leaf = path_of_tensor(data.original_name) or ("",)
    if not leaf.startswith(("weight", "qweight")):
        return ()
    return tuple(path[:-1] if path[1:][-1:] in (["MatMul"], ["MatMulNBits"]) else path)
