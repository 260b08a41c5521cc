"""Sets weights so that an expression takes the value that the file has in its place."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from math import nan

import torch
from torch import Tensor

from ..errors import RUN_FAILURES
from .expressions import Expression, Weight, is_float, squeezed

_RESHAPES = (
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"),
    *("detach", "alias", "clone", "contiguous", "to", "_to_copy", "type_as", "dropout"),
)
_INVERSES: dict[str, Callable[[Tensor], Tensor]] = {
    "neg": torch.neg,
    "exp": torch.log,
    "log": torch.exp,
    "sqrt": torch.square,
    "rsqrt": lambda y: y**-2,
    "reciprocal": torch.reciprocal,
    "sigmoid": torch.logit,
    "tanh": torch.atanh,
    "softplus": lambda y: y + torch.log(-torch.expm1(-y)),
    "softmax": torch.log,
    "view_as_complex": torch.view_as_real,
}
_Inverse = Callable[[Tensor, Tensor], Tensor]
_ARITHMETIC: dict[str, tuple[float, _Inverse, _Inverse]] = {
    "add": (0, torch.sub, torch.sub),
    "sub": (0, torch.add, lambda y, left: left - y),
    "rsub": (0, lambda y, right: right - y, torch.add),
    "mul": (1, torch.div, torch.div),
    "div": (1, torch.mul, lambda y, left: left / y),
    "pow": (1, lambda y, right: y ** (1 / right), lambda y, left: y.log() / left.log()),
}
"""The neutral right operand; then the left and the right one, from the result and the other."""
_MOST_COMBINATIONS = 4096
_COMPUTED = "worked back from a value that the exporter computed from it"
_MERGED = "the exporter merged it with other weights, and only their result is known"


@dataclass(frozen=True)
class Solver:
    origin: Expression | None
    """How the file computes the value, which may show the weights themselves."""
    derivation: str | None = None
    is_inferred: bool = False
    """Whether the target is only known to give the right result."""
    spared: tuple[Weight, ...] = ()
    """Weights that are needed elsewhere, and so must not be settled on just any values."""

    def solve(self, expression: Expression, target: Tensor) -> None:
        """NaN in `target` stands for a value that is not known."""
        if not expression.is_open:
            return
        value = expression.value
        target = target.to(value.device)
        if expression.weight:
            is_lost = self.is_inferred and self.origin and _is_computed(self.origin)
            solver = self._deriving(_COMPUTED) if is_lost else self
            expression.weight.write(target, self._source(), solver.derivation)
            return
        first = expression.operands[0]
        if expression.name in _RESHAPES:
            self.solve(first, target.reshape(first.value.shape))
        elif expression.name in ("t", "transpose", "numpy_T", "mT"):
            self.solve(first, expression.call({first: target}))
        elif not (self._follow_file(expression, target) or self._move_back(expression, target)):
            self._invert(expression, target)

    def _source(self) -> str:
        weights = self.origin.weights if self.origin else ()
        named = [weight for weight in weights if weight.tensor.is_floating_point()]
        return ", ".join(weight.names[0] for weight in named)

    def _deriving(self, derivation: str) -> "Solver":
        return replace(self, derivation=self.derivation or derivation)

    def _follow_file(self, expression: Expression, target: Tensor) -> bool:
        """Finds the call's operands among the values that the file computes the target from.

        That gives a whole table where only some rows are read, and undoes what has no inverse.
        """
        if self.origin is None:
            return False
        same = [part for part in self.origin.parts() if _agree(part.value, target)]
        start = same[-1] if same else self.origin
        parts = [part for part in start.parts() if part not in same]
        unknown = [each for each in expression.operands if each.is_open and is_float(each.value)]
        # A normalised matrix explains as much as the stored one that it was made from.
        parts.sort(key=_is_computed)
        choices = [list(_layouts(parts, each.value)) for each in unknown]
        for choice in islice(product(*choices), _MOST_COMBINATIONS):
            if len({part for part, _ in choice}) < len(choice):
                continue
            given = {each: value for each, (_, value) in zip(unknown, choice, strict=True)}
            if _agree(expression.call(given), target):
                # The simplest first: it tells most about weights that the others have too.
                pairs = zip(unknown, choice, strict=True)
                for each, (part, value) in sorted(pairs, key=lambda pair: len(pair[0].weights)):
                    replace(self, origin=part, is_inferred=True).solve(each, value)
                return True
        return False

    def _move_back(self, expression: Expression, target: Tensor) -> bool:
        """Undoes any call that only moves elements, by running it on their positions."""
        floats = [each for each in expression.operands if each.value.is_floating_point()]
        sizes = [each.value.numel() for each in floats]

        def spread(numbers: Tensor) -> dict[Expression, Tensor]:
            parts = zip(floats, numbers[1:].split(sizes), strict=True)
            return {each: part.view(each.value.shape) for each, part in parts}

        # Position 0 is for the zeros that padding adds.
        positions = torch.arange(1 + sum(sizes), dtype=torch.float64, device=target.device)
        probe = positions.sin()
        try:
            moved = expression.call(spread(positions)).long()
            if moved.min() < 0 or not torch.equal(probe[moved], expression.call(spread(probe))):
                return False
        except RUN_FAILURES:
            return False
        values = torch.full_like(positions, nan)
        is_known = ~target.isnan()
        values[moved[is_known]] = target[is_known].double()
        for each, part in spread(values).items():
            self.solve(each, part)
        return True

    def _invert(self, expression: Expression, target: Tensor) -> None:
        name, first = expression.name, expression.operands[0]
        target = target if target.is_complex() else target.double()
        if name in _ARITHMETIC:
            self._invert_arithmetic(expression, target)
        elif name in _INVERSES:
            self._deriving(_COMPUTED).solve(first, _finite(_INVERSES[name](target)))
        elif name == "_weight_norm":
            direction, length, *axis = expression.arguments[0]
            self._deriving(_MERGED).solve(direction, target)
            self._deriving(_MERGED).solve(length, torch.norm_except_dim(target, 2, *axis))
        elif name == "batch_norm":
            self._invert_standardisation(expression, target)
        elif name == "linear":
            self._fit_linear(expression, target)
        elif first.value.shape == target.shape:
            # Clamping or standardising a second time changes nothing.
            again = expression.call({first: target.to(first.value.dtype)})
            if _agree(again, target, 1e-2):
                self._deriving(_COMPUTED).solve(first, target)

    def _invert_standardisation(self, expression: Expression, target: Tensor) -> None:
        kernel, gain = expression.arguments[0][:2]
        solver = self._deriving(_MERGED)
        if gain is not None:
            spread = target.transpose(0, 1).flatten(1).std(1, correction=0)
            solver.solve(gain, spread)
            target = target / spread.view(-1, *(1,) * (target.ndim - 2))
        solver.solve(kernel, target)

    def _fit_linear(self, expression: Expression, target: Tensor) -> None:
        """By least squares, for a layer whose input is constant too. That input stays as it is."""
        x, weight, *rest = expression.arguments[0]
        bias = rest[0] if rest else None
        if target.isnan().any():
            return
        if bias is not None and not x.weights and not x.value.any():
            self.solve(bias, target.reshape(-1, target.shape[-1])[0])
            return
        solver = replace(self._deriving(_MERGED), origin=None)
        for each in set(x.weights) - set(self.spared):
            each.write(each.tensor.detach().clone(), "", _MERGED)
        rows = x.value.reshape(-1, x.value.shape[-1]).cpu().double()
        rows = rows if bias is None else torch.cat([rows, torch.ones_like(rows[:, :1])], 1)
        fitted = torch.linalg.lstsq(rows, target.reshape(len(rows), -1).cpu(), driver="gelsd")
        # Zeros, such as a first recurrent state, say nothing about the matrix.
        solution = fitted.solution.where(rows.any(0)[:, None], nan)
        solver.solve(weight, solution[: weight.value.shape[1]].T)
        if bias is not None:
            solver.solve(bias, solution[-1])

    def _invert_arithmetic(self, expression: Expression, target: Tensor) -> None:
        neutral, left_from, right_from = _ARITHMETIC[expression.name]
        left, right = (
            each if isinstance(each, Expression) else Expression(target.new_tensor(each))
            for each in expression.arguments[0][:2]
        )
        solver = self._deriving(_MERGED if left.is_open and right.is_open else _COMPUTED)
        if left.is_open and right.is_open:
            if left.value.numel() < right.value.numel() and left_from is right_from:
                left, right = right, left
            idle = replace(solver, origin=None, spared=left.weights)
            idle.solve(right, torch.full_like(right.value, neutral))
        unknown, other, inverse = (
            (left, right, left_from) if left.is_open else (right, left, right_from)
        )
        values = inverse(target, other.value)
        if neutral == 0:  # Next to an attention mask, a sum has lost its digits.
            values = values.where(other.value.abs() < 1e3, nan)
        solver.solve(unknown, _before_broadcast(_finite(values), unknown.value.shape))


def _is_computed(expression: Expression) -> bool:
    return any(part.name in _ARITHMETIC for part in expression.parts())


def _finite(values: Tensor) -> Tensor:
    return values.where(values.isfinite(), nan)


def _before_broadcast(values: Tensor, shape: torch.Size) -> Tensor:
    count = (~values.isnan()).sum_to_size(shape)
    return values.nan_to_num(0).sum_to_size(shape) / count


def _layouts(parts: list[Expression], like: Tensor) -> Iterator[tuple[Expression, Tensor]]:
    """The parts that could be in the place of `like`. A dense layer's matrix may be transposed."""
    found = [
        (part, layout)
        for part in parts
        for layout in ((part.value, part.value.t()) if part.value.ndim == 2 else (part.value,))
        if is_float(layout) and _have_same_rows(layout, like)
    ]
    exact = [pair for pair in found if squeezed(pair[1].shape) == squeezed(like.shape)]
    for part, layout in exact or found:
        yield part, layout.reshape(like.shape).to(like)


def _have_same_rows(a: Tensor, b: Tensor) -> bool:
    """The axes before the last may have been merged."""
    return a.numel() == b.numel() and squeezed(a.shape)[-1:] == squeezed(b.shape)[-1:]


def _agree(value: Tensor, target: Tensor, tolerance: float = 1e-5) -> bool:
    if not _have_same_rows(value, target) or not target.numel():
        return False
    errors = (value.reshape(target.shape).to(target) - target).abs()
    peak = _finite(target).nan_to_num(0).abs().max()
    limit = max(tolerance, 4 * torch.finfo(value.dtype).eps if value.is_floating_point() else 0)
    return bool(((errors <= limit * peak) | ~target.isfinite()).all())
