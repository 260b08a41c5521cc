"""An ordinary LSTM with constant weights as the kernel that packs them."""

from typing import Any

import torch
from torch import Tensor, fx

from ...ops.nn.recurrent import LSTM
from ..graph import become, nodes_calling
from ..kernels.recurrent import PackedLSTM
from ..options import Options


def pack_recurrent_layers(graph: fx.Graph, options: Options) -> None:
    for node in nodes_calling(graph, LSTM):
        inputs: tuple[Any, ...] = (*node.args, *(None,) * 8)
        x, w, r, b, lengths, h, c, peepholes = inputs[:8]
        op = node.target
        is_usual = op.activations is None and op.clip is None and not op.input_forget
        if (
            is_usual
            and not op.layout
            and lengths is None
            and peepholes is None
            and _fit(op, w, r, b)
        ):
            become(node, PackedLSTM(op, (w, r, b)), x, h, c)


def _fit(op: LSTM, w: Any, r: Any, b: Any) -> bool:
    """Whether they are float32 constants of the right shapes, which oneDNN does not check."""
    weights = (w, r) if b is None else (w, r, b)
    if not all(isinstance(each, Tensor) and each.dtype == torch.float32 for each in weights):
        return False
    if w.ndim != 3 or r.ndim != 3:
        return False
    directions, hidden = 1 + (op.direction == "bidirectional"), op.hidden_size or r.shape[2]
    return bool(
        r.shape == (directions, 4 * hidden, hidden)
        and w.shape[:2] == r.shape[:2]
        and (b is None or b.shape == (directions, 8 * hidden))
    )
