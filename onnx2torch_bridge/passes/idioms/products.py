"""Takes away the Reshapes with which exporters fit a product to Gemm or to a MatMul of rank 3."""

import onnx_ir as ir

from ...ir_tools.editing import SCOPE, STOCK, Constant, Rewrite, attribute, input_at, is_op, rank
from ..fusions.matching import Match
from ..layers.recognition import is_weight
from ..scopes import scope_of
from .editor import Editor, after_reshape, are_together, is_from_torch, only_reader, reshaped_from
from .sizes import Shape, broadcasts_as, product


def widen_linear(editor: Editor, node: ir.Node) -> None:
    """Gives a Linear the leading axes that its result gets back, and a bias that is added then."""
    x, weight, last = node.inputs[0], node.inputs[1], after_reshape(node.outputs[0])
    if x is None or last is None:
        return
    before = x.producer()
    is_merged = before and is_op(before, "Reshape", "Flatten") and are_together(node, before)
    takes_bias = input_at(node, 2) is None and not is_from_torch(node)
    add = only_reader(last.outputs[0], "Add") if takes_bias else None
    if not (add or (is_merged and rank(x) == 2)):
        return
    shape, features = editor.sizes.of(last.outputs[0]), attribute(node, "out_features")
    splits = [axis for axis in range(len(shape)) if product(shape[axis:]) == features]
    if not splits:
        return
    # An axis of size 1 may go with either side: it is a single head, or a single token.
    given = editor.sizes.of([*reshaped_from(x, node)][-1])
    leading = shape[: max(splits, key=lambda axis: (shape[:axis] == given[:axis], axis))]
    bias = bias_of(add, (1,) * len(leading) + shape[len(leading) :])
    if bias is None and not (is_merged and len(leading) > 1):
        return

    rewrite = Rewrite(node)
    x = editor.viewed(rewrite, x, (*leading, attribute(node, "in_features")))
    if x is None:
        return
    held = input_at(node, 2) if bias is None else editor.reshaped(bias)
    keywords = {name: given.value for name, given in node.attributes.items()}
    linear = rewrite.add_node(
        "Linear", [x, weight, held], keywords | {"bias": held is not None}, domain=STOCK
    )
    linear.meta["op_type"] = "MatMul"  # Export would write a Gemm, which takes only matrices.
    if add and bias is not None:
        last, linear.meta[SCOPE] = add, scope_of(add) or scope_of(node)
    y = editor.typed(linear.outputs[0], node.outputs[0], (*leading, features))
    result = editor.viewed(Rewrite(last), y, shape)
    assert result is not None
    editor.replace(last, result)
    if rank(node.outputs[0]) == 2:  # Its shape may have other readers.
        editor.replace(node, rewrite.add("Flatten", y, axis=len(leading)))


def bias_of(add: ir.Node | None, shape: Shape) -> Constant | None:
    weights = (value for value in (add.inputs if add else ()) if is_weight(value))
    return next((each for each in weights if broadcasts_as(each, shape)), None)


def widen_matmul(editor: Editor, node: ir.Node) -> None:
    """Parts the batch and the heads, which tf2onnx merges to write an Einsum as a MatMul."""
    last = None if is_from_torch(node) else after_reshape(node.outputs[0])
    if last is None or rank(node.outputs[0]) != 3 or len(node.outputs[0].uses()) > 1:
        return
    sizes, match, rewrite = editor.sizes, Match(node), Rewrite(node)
    shape = sizes.of(last.outputs[0])
    if len(shape) != 4 or shape[2:] != sizes.of(node.outputs[0])[1:]:
        return
    operands = []
    for value in node.inputs:
        swap = match.maker(value, "Transpose")
        is_swapped = swap is not None and tuple(attribute(swap, "perm", ())) == (0, 2, 1)
        merged = swap.inputs[0] if swap and is_swapped else value
        reshape, own = match.maker(merged, "Reshape"), sizes.of(merged)
        leading = sizes.of(match.operands(reshape)[0])[:2]
        if leading[1:] != shape[1:2] or own[:-2] != (product(leading),):
            return
        if (x := editor.viewed(rewrite, merged, (*leading, *own[1:]))) is None:
            return
        operands.append(editor.permuted(rewrite, x, [0, 1, 3, 2]) if is_swapped else x)
    if sizes.broadcast(*(sizes.of(each)[:2] for each in operands)) == shape[:2]:
        editor.replace(last, rewrite.add("MatMul", *operands))
