"""Makes the quantised weights of a QDQ model trainable."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, TypeVar

from torch import fx, nn

from ..errors import InputError
from ..ops import dtypes
from ..ops.quantized.quantization import DequantizeLinear, MicrosoftDequantizeLinear
from ..ops.quantized.quantized_weight import QuantizedWeight
from .blocks import Block
from .inlining import forward_graph
from .origin import ELEMENT_TYPE

Module = TypeVar("Module", bound=nn.Module)
Fetch = tuple[nn.Module, fx.Node]


def unfreeze_quantized(model: Module) -> Module:
    """Turns each weight that is stored behind a DequantizeLinear into a float parameter, in place.

    The model still computes with the rounded weights, at the scales that it came with, and
    `export` stores them quantised again.
    """
    fetches: dict[int, list[Fetch]] = {}
    for module, graph in _graphs(model):
        for node in graph.find_nodes(op="get_attr"):
            fetches.setdefault(id(_target(module, node)), []).append((module, node))
    weights = [group for group in fetches.values() if _is_quantized_weight(group)]
    if not weights and not any(isinstance(each, QuantizedWeight) for each in model.modules()):
        raise InputError("The model stores no weight behind a DequantizeLinear, as QDQ files do.")
    for group in weights:
        _unfreeze(group)
    # The flat graph was a copy, so the steps that fetch the parameters learn their type here.
    unfrozen = {id(_target(*group[0])) for group in weights}
    for module in (each for each in model.modules() if isinstance(each, Block | fx.GraphModule)):
        for step in module.steps if isinstance(module, Block) else module.graph.nodes:
            if step.op == "get_attr" and id(_target(module, step)) in unfrozen:
                step.meta[ELEMENT_TYPE] = dtypes.FLOAT
    return model


def _graphs(module: nn.Module) -> Iterator[tuple[nn.Module, fx.Graph]]:
    """Flat ones. A block that has a hook or a wrapper has a graph of its own."""
    inner = list(module.children())
    if isinstance(module, Block | fx.GraphModule):
        graph = forward_graph(module, len(module.graph.find_nodes(op="placeholder")), {})
        yield module, graph
        inner = [_target(module, node) for node in graph.find_nodes(op="call_module")]
    for each in dict.fromkeys(inner):
        yield from _graphs(each)


def _target(module: nn.Module, node: Any) -> Any:
    return attrgetter(node.target)(module)


def _is_quantized_weight(group: list[Fetch]) -> bool:
    """Whether the tensor is only ever dequantized, and always in the same, constant way."""
    ways = set()
    for module, fetch in group:
        for user in fetch.users:
            step = _target(module, user) if user.op == "call_module" else None
            if type(step) not in (DequantizeLinear, MicrosoftDequantizeLinear):
                return False
            given = [each for each in user.args[1:] if isinstance(each, fx.Node)]
            if user.args[0] is not fetch or any(each.op != "get_attr" for each in given):
                return False
            ways.add((repr(step), *(id(_target(module, each)) for each in given)))
    # Single numbers are not weights here either.
    return len(ways) == 1 and _target(*group[0]).numel() > 1


def _unfreeze(group: list[Fetch]) -> None:
    levels, weight = _target(*group[0]), None
    for module, fetch in group:
        kind = fetch.meta.get(ELEMENT_TYPE) or dtypes.ELEMENT_TYPES[levels.dtype]
        for user in fetch.users:
            old = _target(module, user)
            if isinstance(old, QuantizedWeight):  # Its block is called twice.
                continue
            if weight is None:
                scale, *rest = (_target(module, each) for each in user.all_input_nodes[1:])
                # Halves could not hold the level, nor a small step.
                exact = DequantizeLinear(axis=old.axis, block_size=old.block_size)
                weight = nn.Parameter(exact(levels, scale.float(), *rest))
            new = QuantizedWeight(**old.keywords(), element_type=kind, domain=old.onnx_op[0])
            new.anchor = old.anchor
            module.set_submodule(str(user.target), new.train(old.training))
        folder, _, name = str(fetch.target).rpartition(".")
        owner = module.get_submodule(folder)
        delattr(owner, name)
        owner.register_parameter(name, weight)
