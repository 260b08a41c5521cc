"""A linear layer for one token at a time, whose cost is that of reading its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import onednn
from ..replay.cache import BoundedCache
from ..replay.recording import unrecorded
from .float_layers import Layer, Linear

_WIDEST_PANEL = 384
"""Floats. So many sums stay in AVX-512's registers."""
_VECTOR = 16


@dataclass(eq=False, kw_only=True)
class TokenLinear(Layer):
    """`weight` is float32 panels of (inputs, some outputs), with zeros after the last output.

    One row's product is then an embedding bag for each panel, with the row as the factors. That
    reads memory in order, and costs less a call than oneDNN does.
    """

    outputs: int
    blocks_compilation = True

    def __post_init__(self) -> None:
        panels, depth, width = self.weight.shape
        self._token, self._spread = (1, 1, depth), (1, panels, depth)
        self._bags = (self.weight.view(-1, width), *_runs(panels, depth), False, 0, False)
        self._is_padded = panels * width > self.outputs
        self._for_rows: BoundedCache[Tensor] = BoundedCache(1)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if x.shape != self._token or x.dtype != torch.float32:
            return self.finish(self._of_rows(x), residual)
        y = torch.embedding_bag(*self._bags, x.expand(self._spread).ravel(), True)[0].view(1, 1, -1)
        if self._is_padded:
            y = y[..., : self.outputs]
        return self.finish(y if self.bias is None else y.add_(self.bias), residual)

    def _of_rows(self, x: Tensor) -> Tensor:
        if not (x.ndim > 1 and x.shape[-1] == self._token[2] and onednn.supports(x, self.weight)):
            return F.linear(x, self._matrix(), self.bias)
        with unrecorded():
            packed = self._for_rows.fetch((), lambda: self.packed.for_linear(self._matrix()))
        return onednn.linear(packed, self.bias, onednn.NO_POST_OP, x.contiguous())

    def _matrix(self) -> Tensor:
        return self.weight.mT.flatten(0, 1)[: self.outputs]


@lru_cache(16)
def _runs(panels: int, depth: int) -> tuple[Tensor, Tensor]:
    """Every row, and where each panel starts and the last ends. Shared, to stay in the cache."""
    counted = torch.arange(panels * depth + 1, dtype=torch.int32, device="cpu")
    return counted[:-1], counted[::depth].contiguous()


def panel_maker(weights: list[torch.Size]) -> Callable[[Linear], TokenLinear]:
    """For layers with weights of these shapes.

    They share one array, since numpy asks Linux for huge pages then, which are read a sixth faster.
    """
    free = np.zeros(sum(prod(_panel_shape(*shape)) for shape in weights), np.float32)

    def in_panels(layer: Linear) -> TokenLinear:
        nonlocal free
        shape = _panel_shape(*layer.weight.shape)
        taken, free = np.split(free, [prod(shape)])
        panels = torch.from_numpy(taken).view(shape)
        for panel, rows in zip(panels, layer.weight.split(shape[2]), strict=False):
            panel[:, : len(rows)] = rows.t()
        return TokenLinear(
            weight=panels, outputs=len(layer.weight), bias=layer.bias, activation=layer.activation
        )

    return in_panels


def _panel_shape(outputs: int, depth: int) -> tuple[int, int, int]:
    """Each thread gets as many panels as the next, if there are outputs enough."""
    threads = torch.get_num_threads()
    wanted = -(-outputs // (_WIDEST_PANEL * threads)) * threads
    width = -(-outputs // (wanted * _VECTOR)) * _VECTOR
    return -(-outputs // width), depth, width
