"""The user's code alone, as a module for torch to trace.

What it receives from converted parts is a further input, and what it sends to them a further
output. So no part runs under the tracer, and every size has a value there.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.utils import _pytree as pytree

from ..errors import ExportError
from ..reading.value_types import dims
from .parts import Part
from .recording import NUMBER_TYPES, Call, Handover, Received, Recording, Sent, plain_sizes


class Replay(nn.Module):
    """Returns the module's result, and then all that the calls were sent."""

    def __init__(self, module: nn.Module, recording: Recording, whole: Call | None) -> None:
        super().__init__()
        self.training = False
        self.module = module
        self.player = _Player(recording, whole)

    def forward(self, args: tuple[Any, ...], received: list[Tensor]) -> Any:
        return self.player.play(self.module, args, received)


class _Player:
    def __init__(self, recording: Recording, whole: Call | None) -> None:
        self.recording, self.whole = recording, whole
        self.constant: set[Received] = set()
        """Those whose sizes follow from fixed sizes alone."""
        self.order: dict[Received, None] = {}
        """As the code gets them."""

    def play(self, module: nn.Module, args: tuple[Any, ...], received: list[Tensor]) -> Any:
        calls = self.recording.calls
        self.received = dict(zip(self.recording.received, received, strict=True))
        self.sent: dict[Sent, Tensor] = {}
        self.events = iter(self.recording.events)
        with self.recording.parts.handled_by(self._on_call):
            if self.whole is None:
                result = module(*args)
            else:
                next(self.events)
                result = _CallPlayer(self, self.whole).play([])
        if next(self.events, None) is not None:
            raise _diverged()
        return result, [self.sent[each] for call in calls for each in call.sent]

    def _on_call(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        expected, call = next(self.events, (None, None))
        if expected is not part:
            raise _diverged()
        if call is None:
            return part.forward(*args, **kwargs)
        return _CallPlayer(self, call).play(part.arguments(args, kwargs))


class _CallPlayer:
    def __init__(self, player: _Player, call: Call) -> None:
        self.player, self.call = player, call
        self.slots = iter(call.sent)
        self.symbols: dict[Any, tuple[Any, int]] = {}
        """Each size that was sent, with its value in the example, by its symbol in the graph."""
        sent = {each.value for each in call.sent}
        shapes = (dims(value.shape) for value in call.graph.inputs if value not in sent)
        self.sizes_vary = call.reads_data or any(
            shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes
        )

    def play(self, args: list[Any]) -> Any:
        self._send(args)
        for handover in self.call.foreign:
            node, operands = handover.node, self._operands(handover)
            positional, keywords = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
            result = getattr(self.call.runner, node.op)(node.target, positional, dict(keywords))
            self._send([result, *(operands[each] for each in handover.overwritten)])
        if (end := self.call.result) is None:
            return None
        return fx.map_arg(end.node.args[0], self._operands(end).__getitem__)

    def _send(self, values: Any) -> None:
        for leaf in pytree.tree_leaves(plain_sizes(values)):
            if isinstance(leaf, Tensor):
                self._send_tensor(_copy(leaf))
            elif type(leaf) in NUMBER_TYPES:
                self.sizes_vary |= not has_static_value(leaf)
                self._send_tensor(torch.scalar_tensor(leaf, dtype=NUMBER_TYPES[type(leaf)]))

    def _send_tensor(self, tensor: Tensor) -> None:
        slot = next(self.slots, None)
        if slot is None or len(slot.shape) != tensor.ndim:
            raise _diverged()
        self.player.sent[slot] = tensor
        self.sizes_vary |= not all(map(has_static_value, tensor.shape))
        sizes = zip(tensor.shape, slot.shape, strict=True)
        self.symbols.update(zip(dims(slot.value.shape) or (), sizes, strict=True))

    def _operands(self, handover: Handover) -> dict[fx.Node, Any]:
        return {
            node: pytree.tree_map_only(Received, self._receive, tree)
            for node, tree in handover.operands.items()
        }

    def _receive(self, slot: Received) -> Any:
        """Tells the tracer which of the sizes are those that it knows already."""
        tensor = self.player.received[slot]
        self.player.order[slot] = None
        if not self.sizes_vary:
            self.player.constant.add(slot)
        for size, inferred, real in zip(tensor.shape, slot.sizes, slot.example.shape, strict=True):
            if not self.sizes_vary:
                torch._check(size == real)
            elif inferred in self.symbols and self.symbols[inferred][1] == real:
                torch._check(size == self.symbols[inferred][0])
        return tensor.shape[0] if slot.is_size else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    """The code may go on to change it in place. Keeping its strides fails for a free size of 0."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _diverged() -> ExportError:
    return ExportError(
        "The module calls its converted parts in another way when it is traced than when it runs. "
        "If a free size is 1 in args, make it larger."
    )
