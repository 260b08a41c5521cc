"""Compares the module's outputs with the file's, by the rule that `verify` applies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ..module.converted import ConvertedModule
from ..reading.tensors import to_numpy
from ..validation.report import Check
from ..validation.tolerances import TOLERANCES, Judge, Limits, output_precisions
from .errors import RecoveryError
from .examples import Example, named_leaves
from .tracing import tensors_in


class Pair(NamedTuple):
    place: int
    """Among the module's outputs."""
    check: Check


class Proof:
    def __init__(self, module: nn.Module, converted: ConvertedModule, model: ir.Model) -> None:
        self.module, self.converted, self.model = module, converted, model
        own = {str(each.dtype).removeprefix("torch.") for each in module.parameters()}
        precisions = {"float32", *own, *output_precisions(model.graph).values()}
        self.limits = Limits(least=TOLERANCES[_coarsest({"float32", *own})])
        self.tolerance = TOLERANCES[_coarsest(precisions)]

    def outputs(self, example: Example) -> list[tuple[str, Tensor]]:
        args, kwargs = example.copied()
        with torch.no_grad():
            return outputs_in(self.module(*args, **kwargs))

    def pairs(self, example: Example, doubt: Callable[[int], int]) -> tuple[list[Pair], str]:
        """The module's output for each of the file's, and the criterion.

        The module may give more. Of several that match, `doubt` says which is least likely.
        """
        signature = self.converted.signature
        feeds = example.feeds(self.module, signature)
        arrays = dict(zip(signature.inputs, map(to_numpy, feeds), strict=True))
        judge = Judge(self.model, lambda: [arrays], self.limits)
        with torch.no_grad():
            results = self.converted(*feeds)
        outputs = self.outputs(example)
        if not outputs:
            raise RecoveryError("The module returns no tensor that could be compared.")
        pairs: list[Pair] = []
        results = results if isinstance(results, tuple) else (results,)
        for name, result in zip(signature.output_names, results, strict=True):
            for expected in tensors_in(result):
                found = [
                    Pair(
                        place,
                        judge.check("args", name, _like(output, expected), to_numpy(expected)),
                    )
                    for place, (_, output) in enumerate(outputs)
                ]
                pairs.append(_likeliest(found, pairs, outputs, doubt))
        return pairs, judge.criterion


def outputs_in(result: Any) -> list[tuple[str, Tensor]]:
    return [(name, each) for name, each in named_leaves(result) if isinstance(each, Tensor)]


def _coarsest(precisions: set[str]) -> str:
    return [name for name in TOLERANCES if name in precisions][-1]


def _like(output: Tensor, expected: Tensor) -> Any:
    are_floats = output.is_floating_point() and expected.is_floating_point()
    return to_numpy(output.to(expected.dtype) if are_floats else output)


def _likeliest(
    found: list[Pair],
    earlier: Sequence[Pair],
    outputs: Sequence[tuple[str, Tensor]],
    doubt: Callable[[int], int],
) -> Pair:
    taken = {pair.place for pair in earlier}
    return min(
        found,
        key=lambda pair: (
            not pair.check.matches,
            outputs[pair.place][0] != pair.check.output,
            pair.check.largest_error == float("inf"),
            pair.place in taken,
            doubt(pair.place) if pair.check.matches else 0,
        ),
    )
