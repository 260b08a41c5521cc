"""Recognises the float constants that are stored like weights, but were never learned."""

import re

import onnx_ir as ir
import torch

from ..ir_tools.editing import (
    STOCK,
    Constant,
    attribute,
    convention_of,
    input_at,
    is_op,
    literal,
    traits_of,
)
from ..ops.base import BRIDGE
from .cutting import is_cut

# Simplifiers turn Constant nodes into initializers, under the name of the node's output.
_WAS_A_NODE = re.compile(r"/Constant(OfShape)?(_\d+)?_output_0$")
# ONNX does not tell buffers from parameters, so the end of a name is all that is left of it.
_NAMED_AS_BUFFER = re.compile(
    r"(^|[._/])(mask|anchors?|anchor_grid|priors|window(_sum)?|basis|buffer|inv_freq|freqs_cis"
    r"|(cos|sin)(_cached?)?|mean|std|eps(ilon)?)$"
)


# What exporters call the numbers in a model's code.
_NAMED_AS_LITERAL = re.compile(
    r"^(val|const|scalar_tensor|const_fold_opt_|convert_element_type_default)_\d+$"
    r"|/(x|y|Const(_\d+)?):0$|(^|[._/])eps(ilon)?(_\d+)?$|(^|/)constant(_\d+)?$|/constants/"
)
_NAMED_AS_STATISTIC = re.compile(
    r"(running|moving)_(mean|var|variance)\b|(^|[._/])input_(Mean|Std)"
)
_NAMED_AS_WEIGHT = re.compile(r"(^|[._/])(weight|bias|gamma|beta|kernel)\b|emb|pos")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def is_named_as_literal(constant: Constant) -> bool:
    name = constant.name or ""
    is_number = constant.data.shape == () or constant.tensor.numel() == 1
    return bool(_WAS_A_NODE.search(name) or (is_number and _NAMED_AS_LITERAL.search(name)))


def is_count(constant: Constant) -> bool:
    """Whether it is 0, 1, 2 and so on."""
    flat = constant.tensor.flatten()
    # A look at the start spares a large weight its copy in float64.
    return not flat.is_meta and all(
        torch.equal(part.double(), torch.arange(len(part)).double()) for part in (flat[:16], flat)
    )


def is_known_table(constant: Constant) -> bool:
    """Whether no layer should take it as a weight."""
    name = constant.name or ""
    if _WAS_A_NODE.search(name) or _NAMED_AS_BUFFER.search(name):
        return True
    if any(_rescales_integers(use.node) for use in constant.uses()):
        return True
    is_state = _is_initial_state(constant) and not constant.tensor.is_meta
    return is_state and not constant.tensor.any()  # A state that was learned is not zero.


def _rescales_integers(node: ir.Node) -> bool:
    return is_op(node, "Mul") and any(map(_is_quantisation_step, node.inputs))


def _is_quantisation_step(value: ir.Value | None) -> bool:
    """Whether it is the scale of a dynamic quantisation, or an integer product as floats."""
    node = value.producer() if value else None
    if node is None:
        return False
    if is_op(node, "Cast"):
        source = input_at(node, 0)
        product = source.producer() if source else None
        return product is not None and is_op(product, "MatMulInteger", "ConvInteger")
    return is_op(node, "DynamicQuantizeLinear")


def _is_initial_state(value: ir.Value) -> bool:
    pending = list(value.uses())
    while pending:
        node, index = pending.pop()
        takes = convention_of(node)
        if takes and takes.input_names[index : index + 1] in (("initial_h",), ("initial_c",)):
            return True
        if index == 0 and is_op(node, "Expand", "Tile", "Slice"):
            pending.extend(node.outputs[0].uses())
    return False


def is_fixed_filter(constant: Constant) -> bool:
    """Models keep these as frozen parameters, so a file that lists its parameters has them too."""
    users = _readers(constant)
    return any(_takes_expectation(constant, n) or _is_shared_filter(constant, n) for n in users)


def is_blank_state(constant: Constant) -> bool:
    """Zeros that a loop starts from, which an exporter folded for a fixed batch size."""
    starts = all(is_op(node, "Loop") and index > 1 for node, index in constant.uses())
    return starts and not constant.tensor.is_meta and not constant.tensor.any()


def is_statistic(constant: Constant, graph: ir.Graph) -> bool:
    """Of a decomposed BatchNorm, or of the data that the model's inputs come from."""
    return any(
        _is_variance(constant, user)
        or _is_mean(constant, user)
        or _scales_input(constant, user, graph)
        for user in _readers(constant)
    ) or bool(_NAMED_AS_STATISTIC.search(constant.name or ""))


def _readers(value: ir.Value) -> list[ir.Node]:
    return [use.node for use in value.uses()]


def _is_variance(constant: ir.Value, user: ir.Node) -> bool:
    """Its root is taken, after an epsilon is added."""
    others = [value for value in user.inputs if value is not constant]
    if not is_op(user, "Add") or not all(isinstance(value, Constant) for value in others):
        return False
    return any(
        is_op(node, "Sqrt") or (is_op(node, "Pow") and literal(node.inputs[1]) in (0.5, -0.5))
        for node in _readers(user.outputs[0])
    )


def _is_mean(constant: Constant, user: ir.Node) -> bool:
    """(x - mean) / deviation, or beta - mean * gain."""
    if is_op(user, "Sub") and user.inputs[1] is constant:
        after = _readers(user.outputs[0])
        after += [later for n in after if is_op(n, "Mul") for later in _readers(n.outputs[0])]
        factors = [value for node in after if is_op(node, "Mul", "Div") for value in node.inputs]
        return any(map(_stems_from_variance, factors))
    is_subtracted = any(is_op(node, "Sub") and at == 1 for node, at in user.outputs[0].uses())
    return is_op(user, "Mul") and is_subtracted and any(map(_stems_from_variance, user.inputs))


def _stems_from_variance(value: ir.Value | None, depth: int = 6) -> bool:
    node = value.producer() if value and depth else None
    if node is None or not (traits_of(node).elementwise or traits_of(node).keeps_elements):
        return False
    if any(isinstance(each, Constant) and _is_variance(each, node) for each in node.inputs):
        return True
    return any(_stems_from_variance(each, depth - 1) for each in node.inputs)


def _scales_input(constant: Constant, user: ir.Node, graph: ir.Graph) -> bool:
    """It shifts or scales a model's input on its way to the first layer."""
    if not is_op(user, *_ARITHMETIC) or _NAMED_AS_WEIGHT.search(constant.name or ""):
        return False
    # A whole image is subtracted as a mean. One that is added is a position embedding.
    is_by_channel = sum(size != 1 for size in constant.tensor.shape) <= 1
    if not (is_by_channel or is_op(user, "Sub", "Div")):
        return False
    source = _before_preprocessing(user.outputs[0])
    return source in graph.inputs and not is_cut(source) and _reaches_layer(user.outputs[0])


def _is_preprocessing(node: ir.Node) -> bool:
    if is_op(node, *_ARITHMETIC):
        # tf2onnx makes an input of a Normalization layer's mean.
        are_inputs = all(value and value.is_graph_input() for value in node.inputs)
        return are_inputs or any(isinstance(value, Constant) for value in node.inputs)
    is_padding = is_op(node, "Pad") or is_op(node, "ConvPad", domain=BRIDGE)
    return traits_of(node).keeps_elements or is_padding or is_op(node, "Cast", "Resize")


def _before_preprocessing(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and _is_preprocessing(node):
        variables = [each for each in node.inputs if each and not isinstance(each, Constant)]
        if not variables:
            break
        value = variables[0]
    return value


def _reaches_layer(value: ir.Value) -> bool:
    pending = _readers(value)
    while pending:
        node = pending.pop()
        if node.domain == STOCK and len(node.inputs) > 1:
            return True
        if _is_preprocessing(node):
            pending += _readers(node.outputs[0])
    return False


def _takes_expectation(constant: Constant, user: ir.Node) -> bool:
    """It weighs a Softmax's bins by 0, 1, 2 and so on, as YOLOv8 does to get a box's sides."""
    data = constant.tensor
    if not 2 < data.numel() == max(data.shape, default=0):
        return False
    sources = [value for value in user.inputs if value and not isinstance(value, Constant)]
    node = sources[0].producer() if sources else None
    while node is not None and traits_of(node).keeps_elements and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "Softmax" and is_count(constant)


def _is_shared_filter(constant: Constant, user: ir.Node) -> bool:
    """One filter for every channel of a depthwise convolution, such as a blur."""
    data = constant.tensor
    if user.domain != STOCK or data.ndim < 3 or data.is_meta:
        return False
    is_depthwise = 1 < attribute(user, "groups", 1) == len(data) and data[0].numel() > 1
    return is_depthwise and bool(data[0].all() and (data == data[0]).all())
