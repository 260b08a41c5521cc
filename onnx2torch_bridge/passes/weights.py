"""Says which constants train, and which belong in the state_dict."""

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from ..errors import InputError
from ..ir_tools.editing import (
    Constant,
    Role,
    attribute,
    convention_of,
    input_at,
    is_op,
    subgraphs,
    traits_of,
    walk,
)
from ..ops import dtypes
from ..ops.base import Slot
from .cutting import unknown_name
from .unlearned import (
    is_blank_state,
    is_count,
    is_fixed_filter,
    is_known_table,
    is_named_as_literal,
    is_statistic,
)

WEIGHT_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "LSTM", "GRU", "RNN")
_NAMED_AS_LEARNED = re.compile(
    r"(^|[._/])(temp(erature)?|tau|logit_scale|logit_bias|gamma|slope|weight|bias)"
    r"(:0)?$|/ReadVariableOp(_\d+)?:0$"
)
_STEPS_TO_SOFTMAX = 4


def mark_weights(model: ir.Model, overrides: Mapping[str, bool]) -> None:
    """A weight is a float constant that a gradient can reach, unless something tells otherwise.

    Where layers keep their weights in initializers, Constant nodes are not weights.
    """
    graph = model.graph
    initializers_only = any(
        is_op(node, *WEIGHT_LAYERS) and _stems_from_initializer(input_at(node, 1))
        for node in walk(graph)
    )
    constants = list(_constants(graph))
    # torch's TorchScript exporter writes the state_dict as initializers, and nothing else.
    lists_state = model.producer_name == "pytorch" and any(
        not each.from_initializer and str(each.name).endswith("_output_0") for each in constants
    )
    reached = _reached_by_gradients(graph)
    for constant in constants:
        constant.may_differ = _may_differ(constant, lists_state, initializers_only)
        if constant in reached and constant.element_type in dtypes.STANDARD_FLOATS:
            _mark(constant, lists_state, initializers_only, overrides.get(constant.name or ""))
    _check(overrides, constants, reached)


def settle_weights(graph: ir.Graph) -> None:
    """Runs once layers are recognised, since a layer may hold a weight that does not train."""
    for constant in _constants(graph):
        if constant.trainable and not constant.role_is_final:
            is_guess = constant.given_role is None
            is_unlearned = is_guess and (is_statistic(constant, graph) or is_blank_state(constant))
            constant.trainable = not (is_unlearned or is_fixed_filter(constant))


def _constants(graph: ir.Graph) -> Iterator[Constant]:
    used = (value for node in walk(graph) for value in node.inputs)
    return iter(dict.fromkeys(value for value in used if isinstance(value, Constant)))


def _may_differ(constant: Constant, lists_state: bool, initializers_only: bool) -> bool:
    if constant.given_role is not None:
        return constant.given_role is not Role.CONSTANT
    if constant.element_type == dtypes.STRING or is_named_as_literal(constant):
        return False
    if constant.element_type not in dtypes.STANDARD_FLOATS:
        # In other files, int64 is for shapes and indices, and the narrower types for weights.
        is_dequantized = any(is_op(use.node, "DequantizeLinear") for use in constant.uses())
        is_narrow = constant.element_type != dtypes.INT64 and constant.tensor.numel() > 1
        is_stored = lists_state or is_narrow or is_dequantized
        return constant.from_initializer and is_stored and not is_count(constant)
    is_table = bool(constant.name) and constant.tensor.numel() > 1 and not initializers_only
    return constant.from_initializer or is_table


def _mark(
    constant: Constant, lists_state: bool, initializers_only: bool, override: bool | None
) -> None:
    if override is not None:
        constant.given_role = Role.PARAMETER if override else Role.BUFFER
        constant.role_is_final = True
    if constant.given_role is not None:
        constant.may_be_weight = constant.trainable = constant.given_role is Role.PARAMETER
    else:
        # A constant without a name was an attribute at the model's own opset.
        is_stored = constant.from_initializer or bool(constant.name and not initializers_only)
        constant.may_be_weight = is_stored and not is_known_table(constant)
        constant.trainable = constant.may_be_weight and (
            constant.tensor.numel() > 1 or _is_learned_number(constant, lists_state)
        )
    is_kept = constant.given_role is Role.BUFFER or _is_odd_factor(constant)
    constant.is_state = constant.trainable or (constant.may_differ and is_kept)


def is_named_as_learned(name: str | None) -> bool:
    return bool(_NAMED_AS_LEARNED.search(name or ""))


def _is_learned_number(constant: Constant, lists_state: bool) -> bool:
    if any(is_op(node, "PRelu") and index == 1 for node, index in constant.uses()):
        return True
    is_listed = lists_state and constant.may_differ
    return constant.from_initializer and (is_listed or is_named_as_learned(constant.name))


def _is_odd_factor(constant: Constant) -> bool:
    """Whether a fusion could swallow it as a scale, though no count or width explains it."""
    data = constant.tensor
    if data.numel() != 1 or not 1e-6 < (size := abs(data.item())) < 1e6:
        return False
    powers = [max(size, 1 / size) ** exponent for exponent in (1, 2, 4)]
    if any(abs(power - round(power)) < 1e-5 * power < 0.1 for power in powers):
        return False
    nodes = [node for node, _ in constant.uses() if is_op(node, "Mul", "Div")]
    if any(is_op(value.producer(), "ReduceSum") for n in nodes for value in n.inputs if value):
        return True
    for _ in range(_STEPS_TO_SOFTMAX):
        nodes = list({use.node: None for node in nodes for use in node.outputs[0].uses()})
        if any(is_op(node, "Softmax") for node in nodes):
            return True
    return False


def _check(
    overrides: Mapping[str, bool], constants: list[Constant], reached: set[ir.Value]
) -> None:
    known = {str(each.name) for each in constants}
    floats = (each for each in constants if each.element_type in dtypes.STANDARD_FLOATS)
    possible = {each.name for each in floats if each in reached}
    for name, trains in overrides.items():
        if name not in known:
            raise unknown_name("constant", name, sorted(known))
        if trains and name not in possible:
            raise InputError(f"The constant {name!r} cannot train: no gradient reaches it.")


def _stems_from_initializer(value: ir.Value | None) -> bool:
    while value and (node := value.producer()) and is_op(node, "Reshape", "Transpose", "Cast"):
        value = node.inputs[0]
    return isinstance(value, Constant) and value.from_initializer


def _reached_by_gradients(graph: ir.Graph) -> set[ir.Value]:
    reached = set(graph.outputs)
    for node in walk(graph, backwards=True):
        if reached.isdisjoint(node.outputs) or _blocks_gradients(node):
            continue
        for subgraph in subgraphs(node):
            reached.update(subgraph.outputs)
        takes = convention_of(node)
        inputs = node.inputs[:1] if is_op(node, "CastLike") else node.inputs
        for index, value in enumerate(inputs):
            if value is not None and (takes is None or takes.slot(index) is Slot.TENSOR):
                reached.add(value)
        if is_op(node, "Clip"):  # Its bounds are numbers, unless they were learned.
            reached.update(v for v in node.inputs if isinstance(v, Constant) and v.given_role)
    return reached


def _blocks_gradients(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        return attribute(node, "to") not in dtypes.STANDARD_FLOATS
    return traits_of(node).blocks_gradients or is_op(node, "Shape", "Size")
