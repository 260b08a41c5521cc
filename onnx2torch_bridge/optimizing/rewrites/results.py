"""Makes the model's outputs contiguous, and the caller's own. It is not for subgraphs."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ..graph import Kernel, channels_first, insert
from ..replay.listing import mapped
from .in_place import is_fresh


@dataclass(frozen=True)
class Release(Kernel):
    must_copy: bool
    reads_data = True  # This keeps it out of segments, whose layouts a compiler may change.

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self.must_copy:
                return value.clone(memory_format=torch.contiguous_format)
            return channels_first(value)
        if isinstance(value, list):
            return [self(item) for item in value]
        return value.copy() if isinstance(value, np.ndarray) else value


def release_results(graph: fx.Graph) -> None:
    output = graph.output_node()
    seen: set[int] = set()

    def released(value: Any) -> fx.Node:
        is_part = isinstance(value, fx.Node) and value.target is operator.getitem
        is_own = is_fresh(value.args[0] if is_part else value) and id(value) not in seen
        seen.add(id(value))
        return insert(output, Release(must_copy=not is_own), value)

    output.args = mapped(released, output.args)
