"""nn.RNN, nn.GRU and nn.LSTM as one operator for each of their `num_layers`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.nn import recurrent
from .table import Operators, expands


@expands(nn.RNN, nn.GRU, nn.LSTM)
def _recurrent(out: Operators, layer: nn.RNNBase, x: Any, initial: Any = None) -> Any:
    out.require_rank(3)
    out.require(not layer.proj_size)
    is_lstm, directions = isinstance(layer, nn.LSTM), 1 + layer.bidirectional
    states = () if initial is None else initial if is_lstm else (initial,)
    out.require(isinstance(states, tuple | list))
    if layer.batch_first:
        x = out.add("Transpose", x, perm=(1, 0, 2))
    finals = []
    for depth in range(layer.num_layers):
        rows = (depth * directions,), ((depth + 1) * directions,), (0,)
        own = [out.add("Slice", s, *rows) for s in states] if layer.num_layers > 1 else states
        inputs = (x, *_weights(out, layer, depth), None, *own)
        y, *last = out.add(type(layer).__name__, *inputs, outputs=2 + is_lstm, **_attributes(layer))
        finals.append(last)
        if layer.bidirectional:
            y = out.add("Transpose", y, perm=(0, 2, 1, 3))
            x = out.add("Reshape", y, (0, 0, 2 * layer.hidden_size))
        else:
            x = out.add("Squeeze", y, (1,))
    if layer.batch_first:
        x = out.add("Transpose", x, perm=(1, 0, 2))
    joined = tuple(
        out.add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        for parts in zip(*finals, strict=True)
    )
    return x, joined if is_lstm else joined[0]


def _attributes(layer: nn.RNNBase) -> dict[str, Any]:
    return {
        "hidden_size": layer.hidden_size,
        "direction": "bidirectional" if layer.bidirectional else None,
        "activations": ("Relu",) * (1 + layer.bidirectional) if layer.mode == "RNN_RELU" else None,
        "linear_before_reset": 1 if layer.mode == "GRU" else None,
    }


def _weights(out: Operators, layer: nn.RNNBase, depth: int) -> list[Any]:
    """W, R and B."""
    sides = ("", "_reverse")[: 1 + layer.bidirectional]
    stack = _stacker(getattr(recurrent, type(layer).__name__).torch_gate_order, len(sides))

    def stacked(*names: str) -> Any:
        tensors = (getattr(layer, f"{name}_l{depth}{side}") for side in sides for name in names)
        return out.weight(*tensors, made_by=stack)

    bias = stacked("bias_ih", "bias_hh") if layer.bias else None
    return [stacked("weight_ih"), stacked("weight_hh"), bias]


@cache
def _stacker(order: tuple[int, ...], directions: int) -> Callable[..., Tensor]:
    def stack(*weights: Tensor) -> Tensor:
        gates = [recurrent.in_onnx_order(each, order) for each in weights]
        return torch.cat(gates).reshape(directions, -1, *weights[0].shape[1:])

    return stack
