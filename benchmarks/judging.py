"""Whether an answer is right. No figure is taken from a contestant whose answer is not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from model_zoo.oracle import Feeds
from onnx2torch_bridge.compare import compare

from .contestants import BFLOAT16, listed
from .records import Outcome

QUANTISED_COSINE = 0.99
BFLOAT16_COSINE = 0.999


@dataclass(frozen=True)
class Question:
    feeds: Feeds
    expected: list[Any]
    quantised: bool = False
    """Rounding activations amplifies last-bit differences, so no two runtimes agree closely."""
    carried: Mapping[str, int] = field(default_factory=dict)
    """A decoder's caches, and the outputs that replace them at each step."""
    later: Sequence[list[Any]] = ()
    """A decoder's answers at its next steps."""

    def first_calls(self) -> list["Question"]:
        """Three, since a later call may take another path than the first."""
        answers = self.later or [self.expected] * 2
        return [self, *(replace(self, expected=each) for each in answers)]

    def check(self, contestant: str, result: Any) -> None:
        outputs = listed(result)
        if len(outputs) != len(self.expected):
            raise Outcome("wrong", f"{len(outputs)} outputs, expected {len(self.expected)}")
        for output, expected in zip(outputs, self.expected, strict=True):
            actual = output.numpy(force=True) if isinstance(output, torch.Tensor) else output
            difference = compare(actual, expected)
            if difference.problem is None:
                continue
            loose = self.quantised or contestant == BFLOAT16
            if not loose or difference.largest_error == np.inf:
                raise Outcome("wrong", difference.problem)
            cosine = 1 - _distance(actual, expected)
            if not cosine >= (QUANTISED_COSINE if self.quantised else BFLOAT16_COSINE):
                raise Outcome("wrong", f"cosine {cosine:.4f}")


def _distance(actual: Any, expected: Any) -> float:
    """1 - cosine for vectors of one length. Unlike the cosine, it also sees a wrong scale."""
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.square(a - e).sum() / max(2 * np.square(e).sum(), np.finfo(float).tiny))
