"""Whether an answer is right. No figure is taken from a contestant whose answer is not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from model_zoo.oracle import Feeds
from onnx2torch_bridge.compare import compare
from onnx2torch_bridge.onnx_export.files import to_proto
from onnx2torch_bridge.reading.sources import read_model
from onnx2torch_bridge.validation.saturation import avoid_saturation, saturating_nodes
from onnx2torch_bridge.validation.sessions import open_session

from .contestants import BFLOAT16, arrays, listed
from .records import Outcome

QUANTISED_COSINE = 0.99
"""Rounding activations amplifies last-bit differences, so no two runtimes agree closely."""
WAVEFORM_COSINE = 0.999999
"""Now and then onnxruntime's own optimisations move a few samples beyond the tolerance."""
BFLOAT16_COSINE = 0.999


def open_reference(file: Path) -> Any:
    """Unoptimised onnxruntime, kept from clipping its 8-bit sums on a CPU without VNNI."""
    model = read_model(file)
    if not saturating_nodes(model.graph):
        return open_session(file)
    avoid_saturation(model.graph)
    return open_session(to_proto(model))


@dataclass(frozen=True)
class Question:
    feeds: Feeds
    expected: list[Any]
    least_cosine: float | None = None
    """What passes too, for an answer that misses the usual tolerance."""

    def check(self, contestant: str, result: Any) -> float:
        """Returns the worst output's cosine, which is 1 within the usual tolerance."""
        least, worst = self.least_cosine, 1.0
        if contestant == BFLOAT16:
            least = min(least or 1, BFLOAT16_COSINE)
        outputs = arrays(listed(result))
        if len(outputs) != len(self.expected):
            raise Outcome("wrong", f"{len(outputs)} outputs, expected {len(self.expected)}")
        for actual, expected in zip(outputs, self.expected, strict=True):
            difference = compare(actual, expected)
            if difference.problem is None:
                continue
            if least is None or difference.largest_error == np.inf:
                raise Outcome("wrong", difference.problem)
            cosine = 1 - _distance(actual, expected)
            if not cosine >= least:
                raise Outcome("wrong", f"cosine {cosine:.7g}")
            worst = min(worst, cosine)
        return worst


def _distance(actual: Any, expected: Any) -> float:
    """1 - cosine for vectors of one length. Unlike the cosine, it also sees a wrong scale."""
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.square(a - e).sum() / max(2 * np.square(e).sum(), np.finfo(float).tiny))
