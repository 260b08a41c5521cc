"""Copies a module into a graph for rewriting, with constants and callees in the nodes."""

import copy
import inspect
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..errors import InputError
from ..module.converted import ConvertedModule, Subgraph
from ..module.expansion.in_place import has_own_input
from ..module.expansion.table import NoOperators, expansion_of
from ..module.hooks import has_forward_hooks
from ..module.inlining import flat_graph
from ..module.origin import ELEMENT_TYPE, ORIGIN
from ..ops.base import BUILT_IN, Op
from ..ops.dtypes import NATIVE
from ..ops.quantized.packed_linear import PackedLinear
from ..ops.tensor.shapes import Identity
from ..reading.value_types import TensorType
from .expanding import Steps, remove_unread_steps
from .graph import Foreign
from .replay.listing import linked
from .value_types import TYPE, Type
from .weights import lend, own_copy

_STOCK_LAYERS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.Linear, nn.Embedding, nn.Dropout, nn.Identity),
)
"""Any that reaches the rewrites must suit `graph.is_fresh` and `value_types._of_layer`."""


class Flattener:
    """`finish` turns the graph of a branch or a loop's body into the module that runs it."""

    def __init__(self, finish: Callable[[fx.Graph], nn.Module]) -> None:
        self._finish = finish
        self._copies: dict[int, Any] = {}
        """By the original's id, as deepcopy keeps them, so that tied weights stay tied."""
        self._lent: dict[int, Tensor] = {}

    def flatten(self, module: fx.GraphModule) -> fx.Graph:
        if isinstance(module, ConvertedModule):
            _refuse_hidden_code(module)
        graph = fx.Graph()
        values: dict[fx.Node, Any] = {}
        for node in flat_graph(module).nodes:
            if node.op == "get_attr":
                values[node] = self._constant(_member(module, node))
                continue
            args, kwargs = linked((node.args, node.kwargs), values)
            if node.op == "call_module" and not kwargs:
                with suppress(NoOperators):
                    values[node] = self._expanded(graph, module, node, args)
                    continue
            if node.target is operator.getitem and isinstance(args[0], tuple):
                values[node] = args[0][args[1]]  # One of an expanded layer's results.
                continue
            op, target = node.op, node.target
            if op.startswith("call"):
                op, target = "call_function", self._callee(module, node)
            values[node] = made = graph.create_node(op, target, args, kwargs, name="step")
            made.meta[ORIGIN] = node.meta.get(ORIGIN)
        remove_unread_steps(graph)
        if isinstance(module, ConvertedModule):
            for given, node in zip(
                module._inputs(), graph.find_nodes(op="placeholder"), strict=True
            ):
                if isinstance(kind := module.signature.inputs.get(given.name), TensorType):
                    rank = None if kind.shape is None else len(kind.shape)
                    node.meta[TYPE] = Type(NATIVE.get(kind.element_type), rank)
        return graph

    def _expanded(self, graph: fx.Graph, module: nn.Module, node: fx.Node, args: Any) -> Any:
        layer = _member(module, node)
        expansion = expansion_of(layer)
        if expansion is None or not _is_untouched(layer):
            raise NoOperators
        if getattr(layer, "inplace", False) and not has_own_input(module, node):
            raise NoOperators
        take = self._packed_weight if type(layer) is PackedLinear else self._constant
        return expansion(Steps(graph, node.meta.get(ORIGIN), take), layer, *args)

    def _callee(self, module: fx.GraphModule, node: fx.Node) -> Any:
        if node.op == "call_module":
            called = _member(module, node)
            if node.kwargs or isinstance(called, Subgraph) or not _is_understood(called):
                return Foreign(self._foreign_copy(called))
            if type(called) in (nn.Dropout, nn.Identity):
                return Identity()  # So that every stock layer that is left makes a new tensor.
            if id(called) not in self._copies:
                lent = [("_parameters", "weight")] if type(called) is nn.Linear else []
                self._copies[id(called)] = self._own_copy(called, *lent)
            return self._copies[id(called)]
        if node.op == "call_method":
            return torch.clone if node.target == "clone" else Foreign(node.target)
        is_ours = ELEMENT_TYPE in node.meta or node.target is operator.getitem
        return node.target if is_ours else Foreign(node.target)

    def _constant(self, value: Any) -> Any:
        if id(value) not in self._copies:
            if isinstance(value, Tensor):
                self._copies[id(value)] = own_copy(value)
            elif isinstance(value, np.ndarray):
                self._copies[id(value)] = value.copy()
            else:
                return copy.deepcopy(value, self._copies)
        return self._copies[id(value)]

    def _packed_weight(self, value: Tensor | None) -> Any:
        """A bias may go to an Add of its own, so vectors are copied at once."""
        return (
            self._matrix(value) if value is not None and value.ndim > 1 else self._constant(value)
        )

    def _matrix(self, weight: Tensor) -> Any:
        """It stays the model's own until `copy_lent_weights`, unless there is a copy already."""
        return self._copies.get(id(weight), self._lent.setdefault(id(weight), lend(weight)))

    def _own_copy(self, module: nn.Module, *lent: tuple[str, str]) -> nn.Module:
        """Far quicker than deepcopy. Weights become plain tensors."""
        if getattr(module, "random", False):
            return self._foreign_copy(module)  # It may hold a generator.
        other = object.__new__(type(module))
        state = vars(other)
        state.update(vars(module), training=False)
        state.update({name: each.copy() for name, each in state.items() if type(each) is dict})
        for name in ("_parameters", "_buffers"):
            state[name] = {
                key: self._matrix(each) if (name, key) in lent else self._constant(each)
                for key, each in state[name].items()
            }
        state["_modules"] = children = {
            name: self._finish(self.flatten(child))
            if isinstance(child, Subgraph)
            else child and self._own_copy(child)
            for name, child in module._modules.items()
        }
        for flag in ("random", "reads_data", "holds_foreign"):
            if any(getattr(child, flag, False) for child in children.values()):
                state[flag] = True
        return other

    def _foreign_copy(self, module: nn.Module) -> nn.Module:
        memo: dict[int, Any] = {}
        for part in module.modules():
            # A hook reports to its owner, and not to a copy of that.
            hooks = (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
            memo.update({id(hook): hook for hook in hooks})
            # Pruning and weight_norm leave computed tensors about, which deepcopy refuses.
            computed = (v for v in vars(part).values() if isinstance(v, Tensor) and not v.is_leaf)
            memo.update({id(tensor): tensor.detach().clone() for tensor in computed})
        key = -id(module)
        if key not in self._copies:
            self._copies[key] = copy.deepcopy(module, memo).eval()
        other: nn.Module = self._copies[key]
        return other


def _refuse_hidden_code(module: fx.GraphModule) -> None:
    """Code that runs around the graph's nodes would be lost without a word."""
    code = getattr(type(module).forward, "__code__", None)
    if "forward" in vars(module) or not code or code.co_filename != inspect.getfile(Subgraph):
        raise InputError(
            "The model's forward was replaced, and optimize reads only its graph. Restore "
            "forward, and put your code in a forward hook or around the optimized module."
        )


def _member(module: nn.Module, node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _is_understood(module: nn.Module) -> bool:
    """Whether it is sure to compute what its class says. Subgraphs answer for their own nodes."""
    if isinstance(module, Subgraph):
        return not has_forward_hooks(module)
    is_built_in = isinstance(module, Op) and type(module) is BUILT_IN.get(
        getattr(module, "onnx_op", ("", ""))
    )
    return (is_built_in or type(module) in _STOCK_LAYERS) and _is_untouched(module)


def _is_untouched(module: nn.Module) -> bool:
    tensors = (*module._parameters.values(), *module._buffers.values())
    return (
        not has_forward_hooks(module)
        and all(type(each) in (Tensor, nn.Parameter, type(None)) for each in tensors)
        and getattr(module, "max_norm", None) is None
        and all(child is None or _is_understood(child) for child in module._modules.values())
    )
