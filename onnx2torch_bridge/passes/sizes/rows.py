"""Follows the batch axis through a graph, and refuses a node at which rows bear on each other."""

from collections.abc import Iterator
from contextlib import suppress
from math import nan, prod
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...compare import compare
from ...errors import RUN_FAILURES, brief
from ...ir_tools.cleanup import is_result
from ...ir_tools.editing import attribute, input_at, is_op, label, subgraphs, traits_of
from ...reading.tensors import to_numpy
from .probes import Probes, Refusal
from .running import operands, run_node, with_data

_FAR = 1e4
"""Fits float16, and is far beyond any margin at which a model clamps."""


class Rows:
    """For the batch that one probe doubles."""

    def __init__(self, probes: Probes, probe: int) -> None:
        self.probes, self.probe = probes, probe
        self.carriers = {value for value in probes.graph.inputs if self._axes(value)}
        """The values that depend on what the rows hold."""

    def check(self, graph: ir.Graph) -> None:
        for node in graph:
            # A loop may take the rows one by one, so it is tried as a whole.
            for branch in subgraphs(node) if is_op(node, "If") else ():
                if self.probes.unknown.isdisjoint(branch.outputs):
                    self.check(branch)
            sources = operands(node)[: 1 if is_op(node, "CastLike") else None]
            if is_op(node, "Shape", "Size") or self.carriers.isdisjoint(sources):
                continue
            self.carriers.update(node.outputs)
            if fault := self._fault(node):
                raise Refusal(f"{label(node)} {fault}.")

    def _axes(self, value: ir.Value | None) -> list[int]:
        sizes = self.probes.sizes(value)
        return [axis for axis, size in enumerate(sizes) if size[self.probe] != size.baked]

    def _fault(self, node: ir.Node) -> str | None:
        if not self.probes.unknown.isdisjoint(node.outputs):
            return "gives a result whose shape depends on the data of all rows"
        for value in node.outputs:
            if not value.uses() or isinstance(self.probes[value][0], list):
                continue
            sizes = self.probes.sizes(value)
            growth = [sizes[axis][self.probe] / sizes[axis].baked for axis in self._axes(value)]
            if growth != [2]:
                return "mixes the rows of a batch, or takes only some of them"
        if is_op(node, "Reshape") and self._cuts_rows(node):
            return "spreads each row over the batch axis"
        if traits_of(node).elementwise:
            return "uses the batch size as a number" if self._counts_rows(node) else None
        if self._keeps_rows_apart(node) or self._passes_trial(node):
            return None
        return "gives a row other answers when the rest of the batch changes"

    def _cuts_rows(self, node: ir.Node) -> bool:
        """Whether the batch axis of the result lies elsewhere in the order of the elements."""
        spans = []
        for value in (node.inputs[0], node.outputs[0]):
            if value is None or not (axes := self._axes(value)):
                return False
            baked = self.probes.baked_shape(value)
            spans.append((prod(baked[: axes[0]]), prod(baked[: axes[0] + 1]), self._outer(value)))
        (before, _, outer), (start, end, _) = spans
        return bool(before * outer % start or end % (before * outer))

    def _counts_rows(self, node: ir.Node) -> bool:
        for value in set(operands(node)) - self.carriers:
            results = self.probes[value]
            one, two = results[0], results[self.probe]
            if one is two or not isinstance(one, Tensor) or one.is_meta or two.is_meta:
                continue
            if not self._axes(value) and not _same(one, two):
                return True
        return False

    def _keeps_rows_apart(self, node: ir.Node) -> bool:
        """Given that its results have one batch axis each."""
        operator = traits_of(node)
        if is_result(node) or operator.keeps_elements or is_op(node, "MatMul", "Gemm", "Expand"):
            return True
        if is_op(node, "Concat"):
            rank = len(self.probes.sizes(node.outputs[0]))
            return attribute(node, "axis") % rank not in self._axes(node.outputs[0])
        is_frozen = is_op(node, "BatchNormalization") and not attribute(node, "training_mode", 0)
        is_first_alone = self.carriers.isdisjoint(node.inputs[1:])
        is_leading = self._axes(input_at(node, 0)) == [0]
        return (operator.per_sample or is_frozen) and is_first_alone and is_leading

    def _passes_trial(self, node: ir.Node) -> bool:
        """Each half of the batch must give the same results, whatever the other half holds.

        The values go straight to the node, so nothing before it can tame them.
        """
        given = {value: with_data(self.probes[value][self.probe]) for value in operands(node)}
        try:
            expected = run_node(node, given.__getitem__)
        except RUN_FAILURES as error:
            raise Refusal(f"{label(node)} fails on made-up values: {brief(error)}.") from error
        tried = 0
        for half in (0, 1):
            for changed in self._disturbed(given, 1 - half):
                with suppress(*RUN_FAILURES):  # The node may take no NaN, for one.
                    actual = run_node(node, changed.__getitem__)
                    tried += 1
                    for value, a, b in zip(node.outputs, actual, expected, strict=False):
                        if not _same(self._half(value, a, half), self._half(value, b, half)):
                            return False
        return tried > 0

    def _disturbed(self, given: dict[ir.Value, Any], half: int) -> Iterator[dict[ir.Value, Any]]:
        for scale in (_FAR, -_FAR, nan):
            yield given | {
                value: self._changed(data, self._masks(value, half), scale)
                for value, data in given.items()
                if value in self.carriers
            }

    def _changed(self, data: Any, masks: Any, scale: float) -> Any:
        if isinstance(data, list):
            return [self._changed(*pair, scale) for pair in zip(data, masks, strict=False)]
        if not isinstance(data, Tensor):
            return (
                np.where(masks, "", data).astype(object) if isinstance(data, np.ndarray) else data
            )
        if data.is_floating_point():
            other = (with_data(data.to("meta")).float() + 1) * scale
        elif data.dtype == torch.bool or data.itemsize == 1:
            other = torch.tensor(scale > 0) * (127 if data.dtype != torch.bool else 1)
        else:
            # It may be an index, so it stays within the range that it has.
            other = data.long().max() * (scale > 0) if data.numel() else data
        return torch.where(masks, other.to(data.dtype), data)

    def _masks(self, value: ir.Value, half: int) -> Any:
        """Where in a tensor, or in each of a sequence, that half of the batch lies."""
        results = self.probes[value]
        return _mask(results[0], results[self.probe], self._outer(value), half)

    def _outer(self, value: ir.Value) -> int:
        """How often the batch repeats along its axis."""
        factors = (f for axis in self._axes(value) for f in self.probes.factors(value, axis))
        return next((f.outer for f in factors if f.size[self.probe] != f.size.baked), 1)

    def _half(self, value: ir.Value, result: Any, half: int) -> Any:
        return _masked(result, self._masks(value, half)) if value.uses() else None


def _mask(one: Any, two: Any, outer: int, half: int) -> Any:
    if isinstance(two, list):
        if len(one) == len(two):
            return [_mask(*pair, outer, half) for pair in zip(one, two, strict=True)]
        return [torch.tensor(place // max(len(one), 1) == half) for place in range(len(two))]
    for axis, (small, large) in enumerate(zip(np.shape(one), np.shape(two), strict=False)):
        if small != large:
            halves = torch.arange(large) // max(small // outer, 1) % 2
            return (halves == half).reshape(-1, *[1] * (two.ndim - axis - 1))
    return torch.tensor(True)


def _masked(result: Any, mask: Any) -> Any:
    if isinstance(result, list):
        return [_masked(*pair) for pair in zip(result, mask, strict=False)]
    if not isinstance(result, Tensor | np.ndarray):
        return result if mask else None
    array = np.asarray(to_numpy(result))
    return array[np.broadcast_to(mask.numpy(), array.shape)]


def _same(actual: Any, expected: Any) -> bool:
    return compare(to_numpy(actual), to_numpy(expected)).matches
