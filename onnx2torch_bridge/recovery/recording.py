"""Runs the converted file, and lists where it applies its weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.nn.recurrent import Cell, Recurrent
from .expressions import Expression, weights_of
from .fingerprints import Fingerprint, fingerprint
from .tracing import Tracer, tensors_in
from .uses import Kind, Use, cell


class Recording(Tracer):
    def __init__(self, converted: nn.Module, feeds: Sequence[Any]) -> None:
        named = [
            *converted.named_parameters(remove_duplicate=False),
            *converted.named_buffers(remove_duplicate=False),
        ]
        self.weights = weights_of(dict(named))
        super().__init__(self.weights)
        self.uses: list[Use] = []
        self.activations: list[Fingerprint] = []
        self._is_in_cell = False
        layers = [each for each in converted.modules() if isinstance(each, Recurrent)]
        hooks = [
            hook
            for layer in layers
            if layer.may_fuse
            for hook in (
                layer.register_forward_pre_hook(self._enter_recurrent),
                layer.register_forward_hook(self._leave_recurrent),
            )
        ]
        self.results = self.run(converted, feeds, {})
        for hook in hooks:
            hook.remove()
        for result in tensors_in(self.results):
            if constant := self.operand(result):
                self.offer(Use(Kind.OTHER, [constant], None))

    def operand(self, value: Any) -> Expression | None:
        """Any constant: a weight may have been folded into it, or have become a plain number."""
        if isinstance(value, float):
            return Expression(torch.tensor(value))
        if not isinstance(value, Tensor) or self.is_activation(value):
            return None
        return self.expression(value) or Expression(value)

    def meet(self, use: Use) -> None:
        if not self._is_in_cell:
            self.uses.append(use)

    def computed(self, activation: Tensor) -> None:
        self.activations.append(fingerprint(activation))

    def _enter_recurrent(self, layer: Recurrent, inputs: tuple[Any, ...]) -> None:
        """Which torch calls the operator makes depends on the input, so it is asked instead."""
        x, weights, recurrences, biases, _, *states = (*inputs, None, None)
        for direction in range(len(weights)):
            bias = None if biases is None else biases[direction]
            parts = Cell(weights[direction], recurrences[direction], bias, None, ())
            tensors = layer.kernel_arguments(parts)[0]
            with self.paused():
                if all(operands := [self.operand(each) for each in tensors]):
                    self.offer(cell(operands, x))
        with self.paused():
            for state in filter(None, map(self.operand, states)):
                self.offer(Use(Kind.OTHER, [state], x))
        self._is_in_cell = True

    def _leave_recurrent(self, *_: Any) -> None:
        self._is_in_cell = False
