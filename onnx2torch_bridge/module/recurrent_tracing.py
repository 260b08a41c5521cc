"""Takes nn.RNN, nn.GRU and nn.LSTM through the tools that refuse their kernels.

`fullgraph=True` rejects those layers, torch.export ties them to one length, and vmap has no rule
for them. Under these tools, a generated `forward` runs their weights on the operators' wrappers.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..ops import torch_internals
from ..ops.control_flow import capturing
from ..ops.nn.recurrent import GRU, LSTM, RNN, Recurrent, in_onnx_order
from ..ops.tracing import is_in_onnx_export
from .hooks import has_forward_hooks
from .origin import ORIGIN
from .steps import Step

_WRAPPERS: dict[str, Recurrent] = {
    "LSTM": LSTM(),
    "GRU": GRU(linear_before_reset=1),
    "RNN_TANH": RNN(),
    "RNN_RELU": RNN(activations=("Relu",)),
}


def with_traceable_recurrence(
    forward: Callable[..., Any], steps: Iterable[Step | fx.Node]
) -> Callable[..., Any]:
    if not any(map(_is_recurrent, steps)):
        return forward

    def traceable(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not _needs_wrappers():
            return forward(module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            torch_internals.admit_recurrent_layers()
        return forward(_StandIn(module), *args, **kwargs)

    # torch.compile counts recompilations by code object, and must not count other models'.
    traceable.__code__ = traceable.__code__.replace()
    return functools.wraps(forward)(traceable)


def graph_for_export(graph: fx.Graph, root: nn.Module) -> fx.Graph:
    """torch.export interprets a GraphModule's graph, so it gets one that calls `forward`."""
    if not (capturing.is_traced() and _needs_wrappers() and any(map(_is_recurrent, graph.nodes))):
        return graph

    def forward(*inputs: Any) -> Any:
        return root.forward(*inputs)

    calling = fx.Graph()
    inputs = tuple(map(calling.node_copy, graph.find_nodes(op="placeholder")))
    calling.output(calling.call_function(forward, inputs))
    return calling


def _is_recurrent(step: Step | fx.Node) -> bool:
    origin = step.meta.get(ORIGIN) if step.op == "call_module" else None
    return origin is not None and origin.op_type in ("RNN", "GRU", "LSTM")


def _needs_wrappers() -> bool:
    """Plain torch.compile breaks its graph at these layers, and torch.onnx.export knows them."""
    if capturing.is_traced():
        return capturing.needs_one_graph() and not is_in_onnx_export()
    return torch_internals.is_transforming()


class _StandIn:
    """For a module in generated code. Its members stand in for the module's."""

    def __init__(self, module: nn.Module) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__module, name)
        return _StandIn(member) if isinstance(member, nn.Module) else member

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.__module
        is_stock = type(module) in (nn.RNN, nn.GRU, nn.LSTM) and not module.proj_size
        if is_stock and not has_forward_hooks(module) and args[0].ndim == 3 and not kwargs:
            return _on_wrappers(module, *args)
        return module(*args, **kwargs)


def _on_wrappers(layer: nn.RNNBase, x: Tensor, initial: Any = None) -> Any:
    wrapper, is_lstm = _WRAPPERS[layer.mode], layer.mode == "LSTM"
    states = (initial or (None, None)) if is_lstm else (initial,)
    names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if layer.bias else 2]
    x = x.transpose(0, 1) if layer.batch_first else x
    finals: list[list[Tensor]] = []
    for depth in range(layer.num_layers):
        if depth and layer.dropout:
            x = torch.dropout(x, layer.dropout, layer.training)
        sides = []
        for side in ("", "_reverse")[: 1 + layer.bidirectional]:
            own = [getattr(layer, f"{name}_l{depth}{side}") for name in names]
            w, r, *biases = [in_onnx_order(each, wrapper.torch_gate_order)[None] for each in own]
            bias = torch.cat(biases, 1) if biases else None
            given = [None if state is None else state[len(finals)][None] for state in states]
            y, *last = wrapper.run(x.flip(0) if side else x, w, r, bias, None, given)
            sides.append(y[:, 0].flip(0) if side else y[:, 0])
            finals.append(last)
        x = torch.cat(sides, 2)
    joined = tuple(torch.cat([last[i] for last in finals]) for i in range(len(states)))
    return x.transpose(0, 1) if layer.batch_first else x, joined if is_lstm else joined[0]
