"""If, Loop and Scan. A subgraph takes its own inputs, then the outer values that it reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import dtypes
from ..base import HostBool, HostInt, Op, check_choice, first, op
from ..tensor.shapes import positive_axis, stack, unstack
from ..torch_internals import without_data
from . import capturing
from .capturing import Values

Shapes = tuple[tuple[int | None, ...] | None, ...]
Ways = list[tuple[int, int]]
"""For each scanned tensor, its axis and the stride along that: 1 or -1."""

_MOST_ROWS = 2**20
"""A larger trip count stands for none, as does the largest int64 that exporters write."""


def split_captured(arguments: Sequence[Any], captures: int) -> tuple[Sequence[Any], Sequence[Any]]:
    """A node's own inputs, and the outer values that follow them."""
    count = len(arguments) - captures
    return arguments[:count], arguments[count:]


@op
class If(Op):
    then_branch: nn.Module
    else_branch: nn.Module
    outputs: int | None = None

    def forward(self, cond: HostBool, *captured: Any) -> Any:
        if capturing.needs_one_graph() and capturing.depends_on_data(cond):
            results = capturing.branch(cond, self.then_branch, self.else_branch, captured)
        else:
            results = self.then_branch(*captured) if cond else self.else_branch(*captured)
        _check_results(results, self.outputs)
        return first(len(results), *results)


def _check_results(results: Sequence[Any], outputs: int | None) -> None:
    if outputs is not None and len(results) != outputs:
        raise ValueError(f"the subgraph gave {len(results)} values for {outputs} outputs")


class _Iterating(Op):
    """Runs `body` step by step. Its last results are scan outputs, stacked over the steps."""

    body: nn.Module
    captures: int = 0
    output_types: tuple[int, ...]
    body_shapes: Shapes = ()

    def __post_init__(self) -> None:
        # Empty buffers carry the outputs' device and types through `Module.to`.
        for index, element_type in enumerate(self.output_types):
            if element_type not in (0, dtypes.STRING):
                self.register_buffer(f"anchor_{index}", _anchor(element_type), persistent=False)

    def _no_steps(self, index: int, shapes: Shapes, axis: int = 0) -> Any:
        """A scan output after no steps. As in onnxruntime, a size that is not known is 0."""
        hint = shapes[index - len(self.output_types)] if shapes else None
        shape = [size or 0 for size in hint or ()]
        shape.insert(0 if hint is None else positive_axis(axis, len(shape) + 1), 0)
        element_type = self.output_types[index]
        if element_type == dtypes.STRING:
            return np.empty(shape, dtype=object)
        if not element_type:
            raise ValueError(f"there were no steps, and the type of output {index} is not known")
        is_float = element_type in dtypes.STANDARD_FLOATS
        dtype = None if is_float else dtypes.torch_dtype(element_type)
        return getattr(self, f"anchor_{index}").new_empty(shape, dtype=dtype)


def _anchor(element_type: int) -> Tensor:
    is_float = element_type in dtypes.STANDARD_FLOATS
    return torch.empty(0, dtype=dtypes.torch_dtype(element_type) if is_float else torch.int64)


@op
class Loop(_Iterating):
    """The body takes its counter and condition, and returns its condition, as Python numbers.

    The body's condition ends the loop even where `cond` is left out. The spec would ignore it
    there, but onnxruntime does not, and onnxscript writes `break` in a `for` loop that way.
    """

    def forward(self, m: HostInt | None, cond: HostBool | None, *values: Any) -> Any:
        state, captured = split_captured(values, self.captures)
        carried, outputs = len(state), len(self.output_types)
        steps: list[Sequence[Any]] = []
        going = True if cond is None else cond
        may_capture = capturing.needs_one_graph() and capturing.are_tensors(state)
        while True:
            more = going if m is None else going & (len(steps) < m)
            # A first step in Python shows whether the state keeps its shape.
            is_open = may_capture and steps and m is not None and capturing.is_symbolic(m)
            if is_open or (may_capture and capturing.depends_on_data(more)):
                return first(outputs, *self._captured(m, going, state, captured, steps))
            if not more:
                break
            going, *results = self.body(len(steps), True, *state, *captured)
            _check_results(results, outputs)
            may_capture = may_capture and capturing.have_same_shapes(state, results[:carried])
            state = results[:carried]
            steps.append(results[carried:])
        if steps:
            scans = [stack(column, 0) for column in zip(*steps, strict=True)]
        else:
            scans = [self._no_steps(index, self.body_shapes) for index in range(carried, outputs)]
        return first(outputs, *state, *scans)

    def _captured(
        self, m: int | None, going: bool, state: Values, captured: Values, steps: list[Values]
    ) -> Values:
        """The remaining steps, as one of torch's loops."""
        tables = []
        for index in range(len(state), len(self.output_types)):
            if m is None or (not capturing.is_symbolic(m) and m > _MOST_ROWS):
                raise ValueError("torch's loops cannot collect scan outputs without a trip count")
            rows = [step[index - len(state)] for step in steps]
            done = stack(rows, 0) if rows else self._no_steps(index, self.body_shapes)
            blank = done.new_zeros((torch.sym_max(m, 0), *done.shape[1:]))
            tables.append(blank.index_copy(0, torch.arange(len(rows), device=done.device), done))
        outer = capturing.copies(captured)
        state, scans = capturing.loop(
            lambda i, now: self.body(i, True, *now, *outer), len(steps), m, going, state, tables
        )
        return *state, *scans


@op
class Scan(_Iterating):
    num_scan_inputs: int
    scan_input_axes: tuple[int, ...] | None = None
    scan_input_directions: tuple[int, ...] | None = None
    scan_output_axes: tuple[int, ...] | None = None
    scan_output_directions: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_scan_inputs < 1:
            raise ValueError(f"num_scan_inputs is {self.num_scan_inputs}, but must be positive")
        for direction in (
            *(self.scan_input_directions or ()),
            *(self.scan_output_directions or ()),
        ):
            check_choice("a direction", direction, 0, 1)

    def forward(self, *values: Any) -> Any:
        own, captured = split_captured(values, self.captures)
        carried, outputs = len(own) - self.num_scan_inputs, len(self.output_types)
        if carried < 0:
            raise ValueError(f"num_scan_inputs is {self.num_scan_inputs}, of {len(own)} inputs")
        state = own[:carried]
        ways_in = _ways(self.scan_input_axes, self.scan_input_directions, self.num_scan_inputs)
        ways_out = _ways(self.scan_output_axes, self.scan_output_directions, outputs - carried)
        if capturing.needs_one_graph() and capturing.are_tensors(own):
            length = own[carried].shape[ways_in[0][0]]
            if capturing.is_symbolic(length):
                return first(outputs, *self._captured(own, captured, ways_in, ways_out))
        sources = [
            unstack(scanned, axis)[::stride]
            for scanned, (axis, stride) in zip(own[carried:], ways_in, strict=True)
        ]
        if any(len(source) != len(sources[0]) for source in sources):
            raise ValueError(f"the scan inputs differ in length: {list(map(len, sources))}")
        steps = []
        for elements in zip(*sources, strict=True):
            results = self.body(*state, *elements, *captured)
            _check_results(results, outputs)
            state = results[:carried]
            steps.append(results[carried:])
        if steps:
            columns = zip(zip(*steps, strict=True), ways_out, strict=True)
            scans = [stack(column[::stride], axis) for column, (axis, stride) in columns]
        else:
            shapes = self._step_shapes(state, own[carried:], ways_in, captured)
            scans = [
                self._no_steps(index, shapes, axis)
                for index, (axis, _) in enumerate(ways_out, carried)
            ]
        return first(outputs, *state, *scans)

    def _captured(self, own: Values, captured: Values, ways_in: Ways, ways_out: Ways) -> Values:
        """As torch's scan, for a length that is to stay free."""
        carried, outer = len(own) - self.num_scan_inputs, capturing.copies(captured)

        def step(state: Values, elements: Values) -> Any:
            results = self.body(*state, *elements, *outer)
            _check_results(results, len(self.output_types))
            return results[:carried], results[carried:]

        sources = [
            _along_first(scanned.movedim(axis, 0), stride)
            for scanned, (axis, stride) in zip(own[carried:], ways_in, strict=True)
        ]
        state, stacked = capturing.scan(step, own[:carried], sources)
        scans = [
            _along_first(each, stride).movedim(0, axis)
            for each, (axis, stride) in zip(stacked, ways_out, strict=True)
        ]
        return *state, *scans

    def _step_shapes(
        self,
        state: Sequence[Any],
        scanned: Sequence[Any],
        ways: Ways,
        captured: Sequence[Any],
    ) -> Shapes:
        """The shapes that a step would give, from a run on tensors that have no data."""
        if self.body_shapes and all(s is not None and None not in s for s in self.body_shapes):
            return self.body_shapes
        try:
            with without_data():
                elements = [
                    source.new_empty(source.movedim(axis, 0).shape[1:])
                    for source, (axis, _) in zip(scanned, ways, strict=True)
                ]
                return tuple(result.shape for result in self.body(*state, *elements, *captured))
        except Exception:  # The body needs values, or strings. It was not meant to run at all.
            return self.body_shapes


def _along_first(tensor: Tensor, stride: int) -> Tensor:
    return tensor if stride > 0 else tensor.flip(0)


def _ways(axes: tuple[int, ...] | None, directions: tuple[int, ...] | None, count: int) -> Ways:
    axes, directions = axes or (0,) * count, directions or (0,) * count
    if not len(axes) == len(directions) == count:
        raise ValueError(f"axes {axes} and directions {directions} are not for {count} tensors")
    return [(axis, -1 if back else 1) for axis, back in zip(axes, directions, strict=True)]
