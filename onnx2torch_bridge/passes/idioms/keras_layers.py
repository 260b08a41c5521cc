"""Takes away steps that Keras and tf2onnx put around a layer."""

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Rewrite, attribute, input_at, is_op, literal
from ..fusions.matching import Match
from ..layers.recognition import is_weight
from .editor import Editor, is_from_torch, only_reader
from .products import bias_of
from .selection import selection


def wrap_indices_once(editor: Editor, wrap: ir.Node) -> None:
    """Keras adds the table's size to negative indices, which is what WrapNegative does."""
    match = Match(wrap)
    condition, shifted, indices = selection(match, wrap.inputs[0])
    tested, zero = match.operands(match.maker(condition, "Less"))
    base, size = match.operands(match.maker(shifted, "Add"))
    if (cast := match.maker(tested, "Cast")) and attribute(cast, "to") == ir.DataType.FLOAT:
        tested = match.source(cast.inputs[0])
    is_wrapping = literal(zero) == 0 and literal(size) == attribute(wrap, "size")
    if indices is not None and tested is indices is base and is_wrapping:
        wrap.replace_input_with(0, indices)
        editor.has_tried = True


def drop_idle_reshape(editor: Editor, node: ir.Node) -> None:
    """tf2onnx turns a Transpose of axes of size 1 into a Reshape, even if that changes nothing."""
    if (node.name or "").startswith("Transpose__") and (x := editor.unviewed(node.inputs[0])):
        shape = editor.sizes.of(x)
        if shape and shape == editor.sizes.of(node.outputs[0]):
            editor.replace(node, x)


def narrow_convolution(editor: Editor, node: ir.Node) -> None:
    """TensorFlow runs a Conv1D on images of one row, and adds its bias afterwards."""
    if is_from_torch(node) or attribute(node, "kernel_size")[0] != 1:
        return
    padding = attribute(node, "padding", (0, 0))
    x, weight, bias = node.inputs[0], node.inputs[1], input_at(node, 2)
    before = x.producer() if x else None
    last = only_reader(node.outputs[0], "Squeeze")
    if last is None or literal(input_at(last, 1)) not in ([2], [-2]) or padding[0]:
        return
    shape = editor.sizes.of(x)
    if not (is_weight(weight) and is_op(before, "Transpose", "Unsqueeze") and shape[2:3] == (1,)):
        return
    rewrite = Rewrite(node)
    if len(node.outputs[0].uses()) > 1 or not (
        x := editor.viewed(rewrite, x, shape[:2] + shape[3:])
    ):
        return
    keywords = {name: given.value for name, given in node.attributes.items()}
    keywords = {k: v[1:] if isinstance(v, tuple | list) else v for k, v in keywords.items()}
    add = only_reader(last.outputs[0], "Add") if bias is None else None
    if add and (added := bias_of(add, (1, keywords["out_channels"], 1))):
        last, bias, keywords["bias"] = add, editor.reshaped(added), True
    weight = editor.reshaped(weight, tuple(weight.tensor.squeeze(2).shape))
    editor.replace(last, rewrite.add("Conv1d", x, weight, bias, domain=STOCK, **keywords))
