"""MatMul, MatMul with Add, and Gemm as nn.Linear; Gather as nn.Embedding."""

import onnx_ir as ir

from ...ir_tools.editing import STOCK, Constant, Rewrite, attribute, input_at, is_op, rank, remove
from ...ops.base import BRIDGE
from .recognition import is_weight, layer_rule


@layer_rule("MatMul")
def _matmul(node: ir.Node) -> None:
    x = node.inputs[0]
    weight = _as_rows(node.inputs[1])
    if weight is None:
        return
    add, bias = _following_bias(node, weight)
    rewrite = Rewrite(node)
    linear = _add_linear(rewrite, x, weight, bias)
    if add is None:
        rewrite.replace(linear)
    else:
        Rewrite(add).replace(linear)
        remove(node)


@layer_rule("Gemm")
def _gemm(node: ir.Node) -> None:
    if not _is_plain_gemm(node):
        return
    b, c = node.inputs[1], input_at(node, 2)
    weight = b if attribute(node, "transB", 0) else _as_rows(b)
    if is_weight(weight, rank=2):
        bias = _as_bias(c, weight, input_rank=2)
        rewrite = Rewrite(node)
        linear = _add_linear(rewrite, node.inputs[0], weight, bias)
        rewrite.replace(linear if bias or c is None else rewrite.add("Add", linear, c))


def _is_plain_gemm(node: ir.Node) -> bool:
    is_unscaled = attribute(node, "alpha", 1) == 1 and attribute(node, "beta", 1) == 1
    return is_unscaled and not attribute(node, "transA", 0)


def _add_linear(
    rewrite: Rewrite, x: ir.Value | None, weight: Constant, bias: Constant | None
) -> ir.Value:
    out_features, in_features = weight.tensor.shape
    return rewrite.add(
        "Linear",
        *(x, weight, bias),
        domain=STOCK,
        in_features=in_features,
        out_features=out_features,
        bias=bias is not None,
    )


def _as_rows(matrix: ir.Value | None) -> Constant | None:
    """The right-hand matrix of a product as nn.Linear stores it, if that unties no weight."""
    if matrix is None:
        return None
    if (source := _before_swap(matrix)) is not None:
        return source if is_weight(source, rank=2) else None
    if not is_weight(matrix, rank=2):
        return None
    if "rows" not in matrix.meta:
        movable = all(_takes_rows(user, index) for user, index in matrix.uses())
        matrix.meta["rows"] = matrix.moved(("t",)) if movable else None
    rows: Constant | None = matrix.meta["rows"]
    return rows


def _before_swap(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    swaps = is_op(node, "Transpose") and node and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
    return node.inputs[0] if node and swaps else None


def _takes_rows(node: ir.Node, index: int) -> bool:
    """A language model's head is often tied to its embedding through a Transpose."""
    swapped = node.outputs[0]
    if _before_swap(swapped) is not None:
        return all(place == 0 and _is_lookup(user) for user, place in swapped.uses())
    return index == 1 and _becomes_linear(node)


def _is_lookup(node: ir.Node) -> bool:
    is_by_row = attribute(node, "axis", 0) in (0, -2)
    return is_op(node, "Gather") and is_by_row and rank(node.inputs[1]) != 0


def _becomes_linear(node: ir.Node) -> bool:
    if is_op(node, "Gemm"):
        return _is_plain_gemm(node) and not attribute(node, "transB", 0)
    return is_op(node, "MatMul")


def _following_bias(node: ir.Node, weight: Constant) -> tuple[ir.Node | None, Constant | None]:
    uses = list(node.outputs[0].uses())
    if len(uses) == 1:
        add, index = uses[0]
        if is_op(add, "Add") and add.graph is node.graph:
            bias = _as_bias(add.inputs[1 - index], weight, rank(node.inputs[0]))
            if bias is not None:
                return add, bias
    return None, None


def _as_bias(value: ir.Value | None, weight: Constant, input_rank: int | None) -> Constant | None:
    if not is_weight(value) or value.element_type != weight.element_type:
        return None
    bias, width = value.tensor, weight.tensor.shape[0]
    if bias.shape[-1:] != (width,) or bias.numel() != width:
        return None
    if bias.ndim == 1:
        return value
    keeps_rank = input_rank is not None and bias.ndim <= input_rank
    return value.moved(("flatten",)) if keeps_rank and len(value.uses()) == 1 else None


@layer_rule("Gather")
def _gather(node: ir.Node) -> None:
    table, indices = node.inputs
    if is_weight(columns := _before_swap(table), rank=2):
        table = _as_rows(columns)
    if _is_lookup(node) and is_weight(table, rank=2):
        rows, width = table.tensor.shape
        rewrite = Rewrite(node)
        wrapped = rewrite.add("WrapNegative", indices, domain=BRIDGE, size=rows)
        rewrite.replace(
            rewrite.add(
                "Embedding", wrapped, table, domain=STOCK, num_embeddings=rows, embedding_dim=width
            )
        )
