"""Computes, once, the small nodes whose inputs are all constant."""

from math import prod

import onnx_ir as ir
import torch

from ..ir_tools.editing import Constant, Rewrite, attribute, is_op, traits_of, walk
from ..ir_tools.wrappers import given_inputs, run_wrapper
from ..ops import dtypes

LARGEST_FOLD = 1 << 16
"""Elements in a folded node's result. Anything larger is computed when the model runs."""
FOLDING_BUDGET = 1 << 25
"""Elements in all folded results of one model."""


def fold_constants(graph: ir.Graph) -> None:
    budget: float = FOLDING_BUDGET
    for node in walk(graph):
        inputs = given_inputs(node)
        constants = [value for value in inputs if isinstance(value, Constant)]
        if not constants or len(constants) != len(inputs) - inputs.count(None):
            continue
        if is_op(node, "Shape", "Size"):
            Rewrite(node).replace(_measure(node, constants[0]))
        elif _may_fold(node, constants):
            is_free = traits_of(node).keeps_elements
            try:
                cost = result_size(node, [constant.tensor for constant in constants])
                if cost > min(LARGEST_FOLD, budget) and not is_free:
                    continue
                tensors = [c.tensor if isinstance(c, Constant) else None for c in inputs]
                results = [_wrap(node, constants, each) for each in run_wrapper(node, tensors)]
            except Exception:  # It may lie in a branch that never runs; if it runs, it fails then.
                continue
            budget -= 0 if is_free else cost
            Rewrite(node).replace(*results)


def _measure(node: ir.Node, constant: Constant) -> Constant:
    shape = tuple(constant.data.shape)
    if node.op_type == "Size":
        return Constant(torch.tensor(prod(shape)))
    sizes = shape[attribute(node, "start") : attribute(node, "end")]
    return Constant(torch.tensor(sizes, dtype=torch.int64))


def _may_fold(node: ir.Node, constants: list[Constant]) -> bool:
    op = traits_of(node)
    if not (op.elementwise or op.moves_elements or op.foldable):
        return False
    if any(constant.element_type == dtypes.STRING for constant in constants):
        return False
    source = constants[0]
    if traits_of(node).keeps_elements:
        # With other users left, the result would be a second, untied copy.
        return len(source.uses()) == 1 or not (source.is_state or _is_large(source))
    if any(constant.element_type in dtypes.CARRIERS for constant in constants):
        return False
    if node.op_type == "Cast" and attribute(node, "to") in dtypes.CARRIERS:
        return False
    return not any(constant.is_state or is_quantised(constant) for constant in constants)


def _is_large(constant: Constant) -> bool:
    return constant.tensor.numel() > LARGEST_FOLD


def is_quantised(constant: Constant) -> bool:
    data = constant.data
    if not isinstance(data, torch.Tensor):
        return False
    return data.itemsize == 1 and data.dtype != torch.bool and data.numel() > 1


def result_size(node: ir.Node, tensors: list[torch.Tensor]) -> float:
    """An upper bound, found without allocating."""
    if traits_of(node).elementwise:
        longest = max(tensor.ndim for tensor in tensors)
        shapes = [(1,) * (longest - tensor.ndim) + tuple(tensor.shape) for tensor in tensors]
        return float(prod(max(sizes) for sizes in zip(*shapes, strict=True)))
    match node.op_type, tensors:
        case "Gather", [data, indices]:
            return float(data.numel() / data.shape[attribute(node, "axis", 0)] * indices.numel())
        case "GatherND", [data, indices]:
            return float(data.numel() * prod(indices.shape[:-1]))
        case "ConstantOfShape", [shape]:
            return float(prod(shape.tolist()))
        case "Expand" | "Tile", [data, shape]:
            return float(data.numel() * prod(max(size, 1) for size in shape.tolist()))
        case "Range", [start, limit, delta]:
            return abs((limit.item() - start.item()) / delta.item())
    return sum(prod(max(size, 1) for size in tensor.shape) for tensor in tensors)


def _wrap(node: ir.Node, sources: list[Constant], result: torch.Tensor) -> Constant:
    if is_op(node, "Transpose"):
        order = attribute(node, "perm") or range(result.ndim)[::-1]
        return sources[0].moved(("permute", tuple(order)))
    if traits_of(node).keeps_elements:
        return sources[0].moved(("reshape", tuple(result.shape)))
    value = attribute(node, "value") if is_op(node, "ConstantOfShape") else None
    folded = Constant(result, None if value is None else int(value.dtype))
    folded.may_differ = any(source.may_differ for source in sources)
    folded.folded_from = frozenset([node.op_type]).union(*(each.folded_from for each in sources))
    return folded
