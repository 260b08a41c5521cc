"""Runs the user's module, and fills each weight just before it is applied."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import batch_norm
from .divergence import Sighting
from .expressions import Expression, Weight, is_float, squeezed
from .fingerprints import Fingerprint, fingerprint
from .matching import Match, Matcher, as_operand
from .names import Owners
from .recording import Recording
from .solving import Solver
from .tracing import Tracer, tensors_in
from .uses import Kind, Use

_ABSENT = "the file has none, so it is set to do nothing"


class Filling(Tracer):
    def __init__(self, weights: Sequence[Weight], file: Recording, reach: float) -> None:
        super().__init__(weights)
        self.weights, self.file = weights, file
        owners = Owners(weights)
        self.matcher = Matcher(file, owners, reach)
        self._namesakes = owners.namesakes(file.weights)
        self.sightings: list[Sighting] = []
        self.guesses: list[list[Weight]] = []
        """The weights of each use whose counterpart is in doubt."""
        self.neutral: list[Weight] = []
        """Those that the file seems to lack, and that were set so that they do nothing."""
        self.folded_norms: dict[str, bool] = {}
        """Whether each one's statistics could be measured."""
        self.applied = 0
        """The weights that met an activation."""
        self.steering = 0
        """The weights behind values that Python saw."""
        self.branching_layers: set[str] = set()
        self._guessed: set[Use] = set()
        self._layers = [""]

    @property
    def layer(self) -> str:
        """The path of the innermost module that is running, or that raised an error."""
        return self._layers[-1]

    def fill(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._following(module):
            return self.run(module, args, kwargs)

    def fill_outputs(self, outputs: Sequence[Tensor]) -> None:
        """For those that depend on no input."""
        for operand in filter(None, map(self.operand, outputs)):
            self.offer(Use(Kind.OTHER, [operand], None))

    def operand(self, value: Any) -> Expression | None:
        found = self.expression(value) if isinstance(value, Tensor) else None
        return found if found and (found.weight or is_float(value)) else None

    def takes_whole(self, use: Use) -> bool:
        return self.matcher.has_cell(use)

    def read_on_host(self, tensors: Sequence[Tensor]) -> None:
        self.steering |= self.depends_on(tensors)
        if any(map(self.is_activation, tensors)):
            self.branching_layers.add(self.layer)

    def meet(self, use: Use) -> None:
        if not use.weights:
            return
        use.layer = self.layer
        self.applied |= sum(weight.bit for weight in set(use.weights))
        if use.input is not None and use.fingerprint and use.kind is Kind.PRODUCT:
            self._note(use.fingerprint, use.input, is_input=True)
        is_open = any(each.is_open for each in use.operands if each)
        match = self.matcher.find(use)
        if not is_open:
            return
        if match:
            self._copy(use, match)
        elif use.kind is Kind.BATCH_NORM:
            self._unfold(use)
        elif use.kind in (Kind.SCALE, Kind.SHIFT) and is_float(use.operand.value):
            self._neutralise(use)

    def before_constant_layer(self, operands: Sequence[Expression]) -> None:
        """A layer that sees only weights has no input to be known by, so names come first."""
        for weight in {each for operand in operands for each in operand.weights}:
            theirs, shape = self._namesakes.get(weight), weight.tensor.shape
            # Being an argument of `linear` says which way round a square matrix is.
            is_square = len(shape) == 2 and shape[0] == shape[1]
            is_clear = not is_square or any(each.weight is weight for each in operands[1:])
            if theirs and theirs.tensor.shape == shape and is_clear:
                weight.write(theirs.tensor.to(weight.tensor), theirs.names[0])

    def _copy(self, use: Use, match: Match) -> None:
        if match.is_guess or use.previous in self._guessed:
            self._guessed.add(use)
            self.guesses.append([weight for weight in use.weights if not weight.is_complete])
        for ours, theirs in zip(use.operands, match.operands, strict=False):
            if ours and theirs:
                target = as_operand(theirs.value, ours.value)
                assert target is not None, "the match fits"
                Solver(theirs).solve(ours, target)
            elif ours:
                Solver(None, _ABSENT).solve(ours, torch.zeros_like(ours.value))

    def _unfold(self, use: Use) -> None:
        x = use.input
        assert x is not None
        scale = self.matcher.take_after_batch_norm(use, Kind.SCALE, x.shape[1])
        shift = self.matcher.take_after_batch_norm(use, Kind.SHIFT, x.shape[1])
        is_affine = all(use.operands)
        is_measured = is_affine and batch_norm.can_measure(x)
        values = batch_norm.unfolded(x, scale, shift, use.epsilon, is_affine=is_affine)
        for operand, value in zip(use.operands, values, strict=True):
            if operand:
                Solver(None, "a BatchNorm that the exporter folded away").solve(operand, value)
        owner = use.weights[-1].names[0].rpartition(".")[0]
        self.folded_norms[owner] = is_measured
        if scale is None:
            self._note_fold(use, "has the BatchNorm after it folded in")

    def _neutralise(self, use: Use) -> None:
        """Exporters drop zero biases, and fold a scale or a shift into the layer before it."""
        value = use.operand.value
        is_per_channel = len(squeezed(value.shape)) <= 1
        follows_layer = is_per_channel and any(
            each.kind in (Kind.PRODUCT, Kind.NORMALIZATION) for each in use.chain()
        )
        is_learned = any(weight.is_parameter for weight in use.weights)
        if not self.matcher.is_in_file(use.fingerprint) or not (follows_layer or is_learned):
            return
        weights = [weight for weight in use.weights if not weight.is_complete]
        self.neutral += weights
        if not follows_layer:
            self.guesses.append(weights)
        Solver(None, _ABSENT).solve(use.operand, torch.full_like(value, use.kind is Kind.SCALE))
        if use.kind is Kind.SCALE or any(each.kind is Kind.SHIFT for each in use.chain()):
            self._note_fold(use, f"may have {weights[0].names[0]} folded in")

    def _note_fold(self, use: Use, derivation: str) -> None:
        for weight in (weight for earlier in use.chain() for weight in earlier.weights):
            weight.derivation = weight.derivation or derivation

    def _note(self, value: Fingerprint, tensor: Tensor, *, is_input: bool) -> None:
        distance = self.matcher.activations.nearest(value)
        self.sightings.append(Sighting(self.layer, distance, self.depends_on([tensor]), is_input))

    @contextmanager
    def _following(self, module: nn.Module) -> Iterator[None]:
        hooks = [
            hook
            for path, layer in module.named_modules()
            if not isinstance(layer, torch.jit.ScriptModule)  # It takes no hooks.
            for hook in (
                layer.register_forward_pre_hook(partial(self._enter, path), prepend=True),
                layer.register_forward_hook(self._leave),
            )
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _enter(self, path: str, *_: Any) -> None:
        self._layers.append(path)

    def _leave(self, _layer: nn.Module, _inputs: Any, outputs: Any) -> None:
        with self.paused():
            for output in list(filter(self.is_activation, tensors_in(outputs)))[:1]:
                self._note(fingerprint(output), output, is_input=False)
        self._layers.pop()
