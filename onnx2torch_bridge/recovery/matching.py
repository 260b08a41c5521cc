"""Finds the file's use for each of the module's.

The module is filled as it runs, so up to each layer it has computed what the file did. The layer's
counterpart is then one that gets the same input. Names, and then order, decide among several.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .expressions import Expression, is_float, squeezed
from .fingerprints import ROUNDING, Fingerprint, Fingerprints, ratio
from .names import Owners, projection
from .recording import Recording
from .uses import Kind, Use

aten = torch.ops.aten


@dataclass(frozen=True)
class Piece:
    """Some rows of one of the file's products."""

    use: Use
    rows: slice


@dataclass(frozen=True)
class Match:
    operands: Sequence[Expression | None]
    is_guess: bool = False
    """Whether it is only the best that was left, so that the outputs must bear it out."""


class Matcher:
    def __init__(self, file: Recording, owners: Owners, reach: float) -> None:
        """Activations that are further apart than `reach` are not the same."""
        self._uses, self._reach = file.uses, reach
        self.activations = Fingerprints(file.activations)
        self._placed = [use for use in file.uses if use.fingerprint]
        self._inputs = Fingerprints([use.fingerprint for use in file.uses if use.fingerprint])
        self._owners = {use: owners.of(use.weights) for use in file.uses}
        self._biases = {
            use.previous: use
            for use in reversed(file.uses)
            if use.kind is Kind.SHIFT and use.previous and _is_bias(use, use.previous)
        }
        self.taken: set[Use] = set()
        self._counterparts: dict[Use, Use] = {}
        self._rows_taken: Counter[Use] = Counter()
        self._pieces: dict[Use, list[Piece]] = {}

    def is_in_file(self, activation: Fingerprint | None) -> bool:
        return activation is not None and self.activations.nearest(activation) <= self._reach

    def has_cell(self, use: Use) -> bool:
        return any(_fits(use, other) for other in self._uses)

    def find(self, use: Use) -> Match | None:
        if use.kind is Kind.SHIFT and use.previous in self._pieces:
            return self._bias_of_pieces(use, self._pieces[use.previous])
        siblings = self._with_same_input(use)
        fitting = [other for other in siblings if _fits(use, other)]
        if found := self._take_best(use, [each for each in fitting if self._is_free(each, use)]):
            return found
        # An exporter computes once what two layers with equal weights do.
        if use.kind is Kind.PRODUCT and (
            found := self._regroup(use, siblings) or self._take_best(use, fitting, is_guess=True)
        ):
            return found
        others = [each for each in self._uses if self._is_free(each) and _fits(use, each)]
        if self.is_in_file(use.fingerprint) and use.kind not in (Kind.PRODUCT, Kind.CELL):
            # The file lacks it, unless it applies it at another point and says so by its name.
            others = [other for other in others if self._owners[other] == set(use.weights)]
        return self._take_best(use, others, is_guess=use.fingerprint is not None)

    def lacking(self) -> list[Use]:
        """The module's uses after which the file goes on with a scale or a shift of its own."""
        ends = {
            other.previous
            for other in self._uses
            if other.kind in (Kind.SCALE, Kind.SHIFT) and other not in self.taken
            if any(weight.is_parameter for weight in other.weights)
        }
        return [use for use, other in self._counterparts.items() if other in ends]

    def take_after_batch_norm(self, use: Use, kind: Kind, channels: int) -> Tensor | None:
        """The scale or the shift that stands where the module normalises its input."""
        others = self._with_same_input(use)
        if kind is Kind.SHIFT:
            scales = [other for other in others if other.kind is Kind.SCALE and other in self.taken]
            others += [other for other in self._uses if other.previous in scales]
        for other in others:
            is_free = other.kind is kind and other not in self.taken
            if is_free and squeezed(other.operand.value.shape) == squeezed(torch.Size([channels])):
                self.taken.add(other)
                return other.operand.value.flatten()
        return None

    def _with_same_input(self, use: Use) -> list[Use]:
        if use.fingerprint is None:
            return []
        # An input that another activation is much closer to is only a look-alike.
        limit = min(self._reach, 10 * self.activations.nearest(use.fingerprint) + ROUNDING)
        (near,) = (self._inputs.distances(use.fingerprint) <= limit).nonzero()
        return [self._placed[index] for index in near]

    def _rank(self, use: Use, other: Use) -> int:
        """0 if their names agree, 1 if their roles do, 2 if names say nothing, else 3."""
        if self._owners[other].intersection(use.weights):
            return 0
        roles = projection(use.weights), projection(other.weights)
        if None not in roles:
            return 1 if roles[0] == roles[1] else 3
        return 3 if self._owners[other] else 2

    def _is_free(self, other: Use, use: Use | None = None) -> bool:
        """One that is taken is still free for the use that it clearly belongs to."""
        if other not in self.taken and not self._rows_taken[other]:
            return True
        if use is None or use.kind is not other.kind:
            return False
        if use.kind is Kind.PRODUCT:
            return self._rank(use, other) == 0
        return use.previous in self._counterparts and (
            self._counterparts[use.previous] is other.previous
        )

    def _take_best(self, use: Use, others: list[Use], *, is_guess: bool = False) -> Match | None:
        if not others:
            return None

        def order(other: Use) -> tuple[int, ...]:
            # GroupNorm is exported as an InstanceNorm whose weights do nothing, and then its own.
            is_idle = len(others) > 1 and _does_nothing(other)
            return other.kind is not use.kind, self._rank(use, other), other in self.taken, is_idle

        best = min(others, key=order)
        is_anothers = use.kind is Kind.PRODUCT and self._rank(use, best) == 3
        self.taken.add(best)
        self._counterparts[use] = best
        operands = _rescaled(use, best) if use.kind is Kind.PRODUCT and is_guess else best.operands
        return Match(operands, is_guess or is_anothers)

    def _regroup(self, use: Use, siblings: list[Use]) -> Match | None:
        """For products of one input that only one side has merged, as query, key and value."""
        rows, *columns = use.operand.value.shape
        free = [
            other
            for other in siblings
            if other.kind is Kind.PRODUCT and other not in self.taken
            if squeezed(other.operand.value.shape[1:]) == squeezed(torch.Size(columns))
        ]
        pieces = self._part_of(use, rows, free) or self._merger_of(rows, free)
        if not pieces:
            return None
        self._pieces[use] = pieces
        for piece in pieces:
            self._rows_taken[piece.use] += piece.rows.stop - piece.rows.start
            if self._rows_taken[piece.use] >= _rows(piece.use):
                self.taken.add(piece.use)
        return Match([_joined([(piece.use.operand, piece.rows) for piece in pieces])])

    def _part_of(self, use: Use, rows: int, others: list[Use]) -> list[Piece]:
        for other in others:
            total, start = _rows(other), self._rows_taken[other]
            if start + rows <= total:
                role = projection(use.weights)
                if role is not None:  # The key and the value are of one size, and come last.
                    start = total - (3 - role) * rows if role else 0
                return [Piece(other, slice(start, start + rows))] if start >= 0 else []
        return []

    def _merger_of(self, rows: int, others: list[Use]) -> list[Piece]:
        chosen: list[Use] = []
        for other in others:
            if sum(map(_rows, chosen)) < rows:
                chosen.append(other)
        chosen.sort(key=lambda other: projection(other.weights) or 0)
        pieces = [Piece(other, slice(0, _rows(other))) for other in chosen]
        return pieces if sum(map(_rows, chosen)) == rows else []

    def _bias_of_pieces(self, use: Use, pieces: list[Piece]) -> Match | None:
        parts = []
        for piece in pieces:
            bias = self._biases.get(piece.use)
            operand = bias.operand if bias else Expression(torch.zeros(_rows(piece.use)))
            parts.append((operand.then(aten.reshape.default, [-1]), piece.rows))
            self.taken.update([bias] if bias else [])
        joined = _joined(parts)
        return Match([joined]) if joined.value.numel() == use.operand.value.numel() else None


def _rows(product: Use) -> int:
    return len(product.operand.value)


def _does_nothing(use: Use) -> bool:
    neutral = {Kind.SCALE: 1, Kind.SHIFT: 0}.get(use.kind)
    return neutral is not None and bool((use.operand.value == neutral).all())


def _rescaled(use: Use, other: Use) -> Sequence[Expression | None]:
    """For learned queries. The file's attention puts the root of its scale on them and on the
    keys, where the module may put all of it on the queries, or on their product."""
    factor = (
        ratio(other.fingerprint, use.fingerprint) if use.fingerprint and other.fingerprint else 1
    )
    if abs(factor - 1) < 1e-3:
        return other.operands
    step = use.operand
    while len(sources := [each for each in step.operands if each.weights]) == 1:
        if step.name in ("mul", "div"):
            return [other.operand.then(aten.mul.Scalar, factor)]
        step = sources[0]
    return [other.operand.then(aten.div.Scalar, factor)]


def _is_bias(shift: Use, product: Use) -> bool:
    return product.kind is Kind.PRODUCT and shift.operand.value.numel() == _rows(product)


def _joined(parts: list[tuple[Expression, slice]]) -> Expression:
    cut = [whole.then(aten.slice.Tensor, 0, rows.start, rows.stop) for whole, rows in parts]
    return Expression.of_call(
        torch.cat([each.value for each in cut]), aten.cat.default, ((cut,), {})
    )


def _fits(use: Use, other: Use) -> bool:
    if use.kind is not other.kind and (
        Kind.OTHER not in (use.kind, other.kind) or len(use.operands) != len(other.operands)
    ):
        return False
    if use.kind is not other.kind and Kind.PRODUCT in (use.kind, other.kind):
        return False
    pairs = zip(use.operands, other.operands, strict=False)
    return all(as_operand(b.value, a.value) is not None for a, b in pairs if a and b)


def as_operand(value: Tensor, like: Tensor) -> Tensor | None:
    """The file's value in the module's shape, which may have other axes of size 1, or repeats."""
    if is_float(value) != is_float(like):
        return None
    if squeezed(value.shape) == squeezed(like.shape):
        return value.reshape(like.shape)
    if value.ndim == like.ndim > 2 and len(like) == 1 and value.shape[1:] == like.shape[1:]:
        # An exporter has written it out for each sample of a fixed batch.
        return value[:1] if torch.equal(value, value[:1].expand_as(value)) else None
    once, like_once = _without_repeats(value), _without_repeats(like)
    if squeezed(once.shape) == squeezed(like_once.shape):
        return once.reshape(like_once.shape).expand(like.shape)
    return None


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
