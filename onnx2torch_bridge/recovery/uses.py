"""The places where a weight meets an activation, described alike however they were written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .expressions import Expression, Weight
from .fingerprints import Fingerprint

aten = torch.ops.aten

_PRODUCTS = ("matmul", "mm", "bmm")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
CELLS = tuple(f"{name}_cell" for name in _RECURRENT)
WHOLE = (*_PRODUCTS, *_RECURRENT, *CELLS, "batch_norm")
"""The operators that are described as they are, though torch could decompose them."""


class Kind(Enum):
    PRODUCT = auto()
    """A dense layer or a convolution. The weight has a row for each output channel."""
    SCALE = auto()
    SHIFT = auto()
    BATCH_NORM = auto()
    """Takes the weight, the bias, the mean and the variance."""
    CELL = auto()
    """One direction of a recurrent layer. Takes two matrices and two biases, in torch's order."""
    NORMALIZATION = auto()
    """Takes no weight, but is what a scale and a shift may belong to."""
    OTHER = auto()


@dataclass(eq=False)
class Use:
    kind: Kind
    operands: Sequence[Expression | None]
    input: Tensor | None
    """None if it is out of sight, as between the layers of an LSTM. It is soon let go of."""
    epsilon: float = 0.0
    fingerprint: Fingerprint | None = None
    layer: str = ""
    previous: "Use | None" = None
    """The use that made the input, if nothing has been computed from that since."""

    @property
    def operand(self) -> Expression:
        return next(each for each in self.operands if each)

    @property
    def weights(self) -> list[Weight]:
        return [weight for each in self.operands if each for weight in each.weights]

    def chain(self) -> Iterator["Use"]:
        """The uses directly before it, back to a product or a normalisation."""
        use = self.previous
        while use:
            yield use
            use = use.previous if use.kind in (Kind.SCALE, Kind.SHIFT, Kind.BATCH_NORM) else None


def uses_in(
    name: str, args: Sequence[Any], x: Tensor, operand: Callable[[Any], Expression | None]
) -> list[Use]:
    """`x` is the call's first activation. `operand` gives None for what cannot be a weight."""
    if name in _PRODUCTS:
        left, right = map(operand, args[:2])
        matrix = left or right
        return [_product(matrix, x, transposed=left is None)] if matrix else []
    if name == "convolution" and (kernel := operand(args[1])):
        return [Use(Kind.PRODUCT, [kernel], x)]
    if name == "batch_norm" and not args[5]:
        return [Use(Kind.BATCH_NORM, [operand(each) for each in args[1:5]], x, epsilon=args[7])]
    if name in CELLS:
        return [cell([operand(each) for each in args[2:]], x)]
    if name in _RECURRENT:
        return _recurrent(args, x, operand)
    kind = {"mul": Kind.SCALE, "add": Kind.SHIFT}.get(name, Kind.OTHER)
    return [Use(kind, [found], x) for each in tree_leaves(args) if (found := operand(each))]


def cell(operands: Sequence[Expression | None], x: Tensor | None) -> Use:
    matrices = [each for each in operands if each and each.value.ndim == 2]
    biases = [each for each in operands if each and each.value.ndim == 1]
    return Use(Kind.CELL, [*matrices[:2], *(biases or (None, None)), *matrices[2:]], x)


def _product(matrix: Expression, x: Tensor, *, transposed: bool) -> Use:
    while matrix.value.ndim > 2 and (len(matrix.value) == 1 or matrix.value.stride(0) == 0):
        matrix = matrix.then(aten.select.int, 0, 0)
    if matrix.value.ndim == 1:
        matrix = matrix.then(aten.unsqueeze.default, 0)
    elif transposed:
        matrix = matrix.then(aten.transpose.int, -1, -2)
    return Use(Kind.PRODUCT, [matrix], x)


def _recurrent(
    args: Sequence[Any], x: Tensor, operand: Callable[[Any], Expression | None]
) -> list[Use]:
    is_packed = not isinstance(args[3], bool)
    state, tensors, _, layers, _, _, is_bidirectional = args[1 + is_packed : 8 + is_packed]
    directions = 1 + is_bidirectional
    size = len(tensors) // (layers * directions)
    cells = [
        cell(
            [operand(each) for each in tensors[index * size : (index + 1) * size]],
            x if index < directions and not is_packed else None,
        )
        for index in range(layers * directions)
    ]
    initial = [found for each in tree_leaves(state) if (found := operand(each))]
    return [*cells, *(Use(Kind.OTHER, [each], x) for each in initial)]
