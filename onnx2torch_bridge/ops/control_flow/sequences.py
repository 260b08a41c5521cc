"""Sequences, which are lists, and optionals, which are their value or None."""

from typing import Any

from numpy import ndarray
from torch import Tensor, nn

from .. import dtypes
from ..base import HostInt, HostIntOrInts, Op, check_choice, first, op
from ..rare_dtypes import by_proxy
from ..tensor.shapes import concatenate, stack, unstack
from .subgraphs import split_captured


@op
class SequenceEmpty(Op):
    dtype: int | None = None

    def forward(self) -> list[Tensor]:
        return []


@op
class SequenceConstruct(Op):
    def forward(self, *inputs: Tensor) -> list[Tensor]:
        return list(inputs)


@op
class SequenceLength(Op):
    host_result = dtypes.INT64

    def forward(self, input_sequence: list[Tensor]) -> int:
        return len(input_sequence)


@op
class SequenceAt(Op):
    def forward(self, input_sequence: list[Tensor], position: HostInt) -> Tensor:
        return input_sequence[position]


@op
class SequenceInsert(Op):
    def forward(
        self, input_sequence: list[Tensor], tensor: Tensor, position: HostInt | None = None
    ) -> list[Tensor]:
        if position is None:
            return [*input_sequence, tensor]
        if abs(position) > len(input_sequence):
            raise IndexError(f"position {position} is outside a sequence of {len(input_sequence)}")
        return [*input_sequence[:position], tensor, *input_sequence[position:]]


@op
class SequenceErase(Op):
    def forward(self, input_sequence: list[Tensor], position: HostInt = -1) -> list[Tensor]:
        rest = list(input_sequence)
        del rest[position]
        return rest


@op
class ConcatFromSequence(Op):
    axis: int
    new_axis: int = 0

    def __post_init__(self) -> None:
        check_choice("new_axis", self.new_axis, 0, 1)

    def forward(self, input_sequence: list[Tensor]) -> Any:
        if not input_sequence:
            raise ValueError("the sequence is empty")
        return (stack if self.new_axis else concatenate)(input_sequence, self.axis)


@op
class SplitToSequence(Op):
    """`keepdims` counts only where `split` is left out."""

    axis: int = 0
    keepdims: int = 1

    def forward(self, input: Tensor, split: HostIntOrInts | None = None) -> Any:
        if isinstance(input, ndarray):
            return by_proxy(self.forward, input, split)
        if split is None and not self.keepdims:
            return list(unstack(input, self.axis))
        if not isinstance(split, tuple) and input.shape[self.axis] == 0:
            return []  # torch would give one empty part.
        return list(input.split(1 if split is None else split, self.axis))


@op
class SequenceMap(Op):
    """A further input that is a sequence is walked in step; a tensor goes whole to every call."""

    body: nn.Module
    captures: int = 0
    outputs: int = 1

    def forward(self, input_sequence: list[Tensor], *values: Any) -> Any:
        others, captured = split_captured(values, self.captures)
        count = len(input_sequence)
        columns = [other if isinstance(other, list) else [other] * count for other in others]
        if any(len(column) != count for column in columns):
            raise ValueError(f"the sequences differ in length: {[count, *map(len, columns)]}")
        rows = [self.body(*row, *captured) for row in zip(input_sequence, *columns, strict=True)]
        return first(self.outputs, *([row[i] for row in rows] for i in range(self.outputs)))


@op
class Optional(Op):
    type_: bytes | None = None
    """The serialized TypeProto of the value that an empty optional lacks."""

    def forward(self, input: Any = None) -> Any:
        return input


@op
class OptionalHasElement(Op):
    host_result = dtypes.BOOL

    def forward(self, input: Any = None) -> bool:
        return input is not None


@op
class OptionalGetElement(Op):
    def forward(self, input: Any) -> Any:
        if input is None:
            raise ValueError("the optional is empty")
        return input
