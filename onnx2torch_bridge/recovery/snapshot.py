"""Puts a module back as it was."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from .expressions import Weight


class Snapshot:
    def __init__(self, module: nn.Module, weights: Sequence[Weight]) -> None:
        self._values = {weight: weight.tensor.detach().to("cpu", copy=True) for weight in weights}
        self._weights = {id(weight.tensor): weight for weight in weights}
        self._buffers = [(each, each.detach().to("cpu", copy=True)) for each in module.buffers()]
        self._attributes = [(vars(each), dict(vars(each))) for each in module.modules()]
        self._contents = [
            (value, dict(value) if isinstance(value, dict) else list(value))
            for attributes, _ in self._attributes
            for value in attributes.values()
            if isinstance(value, dict | list)
        ]

    def restore_values(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            weight.tensor.data.copy_(self._values[weight])

    def restore_attributes(self) -> None:
        """Modes, and whatever `forward` has counted or cached, maybe from unfilled weights."""
        for buffer, value in self._buffers:
            weight = self._weights.get(id(buffer))
            is_filled = weight is not None and weight.version
            if not is_filled and not torch.equal(buffer.cpu(), value):
                buffer.data.copy_(value)
        for current, saved in (*self._attributes, *self._contents):
            if _identities(current) == _identities(saved):
                continue
            current.clear()
            if isinstance(current, dict):
                current.update(saved)
            else:
                current.extend(saved)


def _identities(container: dict[Any, Any] | list[Any]) -> list[Any]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in items]


@contextmanager
def keeping_random_state(weights: Sequence[Weight]) -> Iterator[None]:
    devices = {weight.tensor.device for weight in weights if weight.tensor.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
