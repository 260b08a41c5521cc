"""LSTM on oneDNN, with its weights packed once."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.base import first
from ...ops.nn.recurrent import LSTM
from ..backends import onednn
from ..replay.recording import as_one_step, is_recording
from .base import Kernel

_FEWEST_STEPS = 4


@dataclass(eq=False)
class PackedLSTM(Kernel):
    """Stands for an LSTM with the usual activations, time first, and no lengths or peepholes."""

    plain: LSTM
    weights: tuple[Tensor, Tensor, Tensor | None]
    dtype: torch.dtype = torch.float32
    """The type that it computes in."""
    _packed: list[onednn.PackedWeights] = field(init=False)

    def __post_init__(self) -> None:
        self._packed = [onednn.PackedWeights() for _ in self.weights[0]]

    def __call__(self, x: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> Any:
        w, r, _ = self.weights
        is_long = x.ndim == 3 and len(x) >= _FEWEST_STEPS and x.shape[2] == w.shape[2]
        if is_long and onednn.supports(x, w) and onednn.has_kernels(self.dtype):
            zeros = x.new_zeros(len(w), x.shape[1], r.shape[2])
            states = [zeros if given is None else given for given in (h, c)]
            if all((each.shape, each.dtype) == (zeros.shape, x.dtype) for each in states):
                # Steps after the last change only the final states.
                may_round = self.plain.outputs == 1 and not is_recording()
                extra = onednn.shortfall(len(x), 8) if may_round else 0
                return as_one_step(partial(self._run, extra), x, *states)
        if h is not None and c is not None and self._is_one_step(x, h, c):
            return self._step(x[0], h[0], c[0])
        return self.plain.forward(x, *self.weights, None, h, c)

    def _is_one_step(self, x: Tensor, h: Tensor, c: Tensor) -> bool:
        w, r, _ = self.weights
        if not (x.ndim == 3 and len(x) == len(w) == 1 and x.dtype == h.dtype == c.dtype == w.dtype):
            return False
        return h.shape == c.shape == (1, x.shape[1], r.shape[2])

    def _step(self, x: Tensor, h: Tensor, c: Tensor) -> Any:
        """A stream brings one step at a time, whose cost lies in the number of calls."""
        w, r, b = self.weights
        size = r.shape[2]
        bias = w.new_zeros(()) if b is None else b.view(2, -1).sum(0)
        gates = torch.addmm(torch.addmm(bias, x, w[0].t()), h, r[0].t())
        admit, output, forget = gates[:, : 3 * size].sigmoid().chunk(3, 1)
        c = (forget * c).addcmul(admit, gates[:, 3 * size :].tanh())
        h = output * c.tanh()
        return first(self.plain.outputs, h[None, None], h[None], c[None])

    def _run(self, extra: int, *inputs: Tensor) -> Any:
        """Each direction goes on for `extra` steps, so that lengths share oneDNN's code."""
        x, h, c = (each.to(self.dtype).contiguous() for each in inputs)
        steps, results = len(x), []
        x = torch.constant_pad_nd(x, (0, 0, 0, 0, extra, extra)) if extra else x
        for index, packed in enumerate(self._packed):
            backwards = index == 1 or self.plain.direction == "reverse"
            own = x[: steps + extra] if backwards else x[extra:]
            weights = packed.for_lstm(partial(self._in_torchs_order, index), own.shape)
            y, *last = onednn.lstm(own, weights, h[index], c[index], backwards)
            y = y[extra:] if backwards else y[:steps]
            results.append((y, *(each.view_as(h[index]) for each in last)))
        columns = list(zip(*results, strict=True))[: self.plain.outputs]
        stacked = [torch.stack(parts, int(i == 0)).float() for i, parts in enumerate(columns)]
        return first(len(stacked), *stacked)

    def _in_torchs_order(self, index: int) -> list[Tensor]:
        w, r, b = self.weights
        biases = w.new_zeros(2, w.shape[1]) if b is None else b[index].view(2, -1)
        order = list(LSTM.torch_gate_order)
        gates = (each.unflatten(0, (4, -1))[order] for each in (w[index], r[index], *biases))
        return [each.flatten(0, 1).to(self.dtype) for each in gates]
