"""RNN, GRU and LSTM: torch's fused kernels where the attributes allow, else a step at a time."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base import Op, check_choice, first, op
from ..control_flow import capturing
from ..torch_internals import is_transforming
from .recurrent_activations import Activation, read_activations

State = tuple[Tensor, ...]
"""The hidden state, and for LSTM the cell state after it."""


class Cell(NamedTuple):
    """One direction's weights and activations. W and R are whatever `product` takes."""

    W: Any
    R: Any
    B: Tensor | None
    P: Tensor | None
    activations: tuple[Activation, ...]


class Recurrent(Op):
    """Directions, layouts and sequence lengths. Subclasses supply the cell.

    For weights of another kind, override `product`, clear `may_fuse`, and call `run`.
    """

    activation_alpha: tuple[float, ...] | None = None
    activation_beta: tuple[float, ...] | None = None
    activations: tuple[str, ...] | None = None
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0
    outputs: int = 2

    usual_activations: ClassVar[tuple[str, ...]]
    torch_gate_order: ClassVar[tuple[int, ...]]
    may_fuse: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, "forward", "reverse", "bidirectional")
        check_choice("layout", self.layout, 0, 1)
        if self.clip is not None and not self.clip >= 0:
            raise ValueError(f"clip is {self.clip}, but must not be negative")
        both = self.direction == "bidirectional"
        self._backwards = (False, True) if both else (self.direction == "reverse",)
        each, directions = len(self.usual_activations), len(self._backwards)
        names = self.activations or self.usual_activations * 2
        if len(names) not in (each * directions, each * 2):
            raise ValueError(f"there are {len(names)} activations, not {each * directions}")
        found = read_activations(names, self.activation_alpha or (), self.activation_beta or ())
        self._activations = [found[i * each : (i + 1) * each] for i in range(directions)]
        self._fuses = [
            self.may_fuse and self.clip is None and self.has_kernel(tuple(f.name for f in group))
            for group in self._activations
        ]

    def torch_activation(self) -> str | None:
        """The first activation, if one of torch's layers can compute every direction."""
        names = {group[0].name for group in self._activations}
        return names.pop() if all(self._fuses) and len(names) == 1 else None

    def has_kernel(self, activations: tuple[str, ...]) -> bool:
        raise NotImplementedError

    def kernel(self, cell: Cell, x: Tensor, state: State) -> State:
        """Returns every step's hidden state, then the last state, each with a leading axis."""
        raise NotImplementedError

    def step(self, cell: Cell, gates: Tensor, state: State) -> State:
        """`gates` holds the input's share of the gates, biases included."""
        raise NotImplementedError

    def product(self, x: Tensor, weight: Any) -> Tensor:
        """One direction's W times all of the input, or its R times one step's hidden state."""
        return F.linear(x, weight)

    def input_bias(self, B: Tensor) -> Tensor:
        return B.view(2, -1).sum(0)

    def forward(
        self,
        X: Tensor,
        W: Tensor,
        R: Tensor,
        B: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
    ) -> Any:
        return self.run(X, W, R, B, sequence_lens, (initial_h,))

    def run(
        self,
        X: Tensor,
        W: Any,
        R: Any,
        B: Tensor | None,
        lengths: Tensor | None,
        initial: Sequence[Tensor | None],
        P: Tensor | None = None,
    ) -> Any:
        """W and R are indexed by direction. Unless they are tensors, hidden_size must be set."""
        hidden = R.shape[-1] if self.may_fuse or self.hidden_size is None else self.hidden_size
        if self.hidden_size not in (None, hidden):
            raise ValueError(f"hidden_size is {self.hidden_size}, but R has {hidden} columns")
        if len(W) != len(self._backwards):
            raise ValueError(f"W has {len(W)} directions, but direction is {self.direction!r}")
        if self.layout:
            X = X.transpose(0, 1)
        results = []
        for i, backwards in enumerate(self._backwards):
            bias, peepholes = None if B is None else B[i], None if P is None else P[i]
            cell = Cell(W[i], R[i], bias, peepholes, self._activations[i])
            state = tuple(
                X.new_zeros(X.shape[1], hidden) if given is None else given.select(self.layout, i)
                for given in initial
            )
            y, *last = self._sweep(
                cell, _reversed(X, lengths) if backwards else X, state, lengths, self._fuses[i]
            )
            results.append((_reversed(y, lengths) if backwards else y, *last))
        Y = _stack([result[0] for result in results], 1)
        finals = [_stack([r[i] for r in results], self.layout) for i in range(1, self.outputs)]
        return first(self.outputs, Y.permute(2, 0, 1, 3) if self.layout else Y, *finals)

    def _sweep(
        self, cell: Cell, x: Tensor, state: State, lengths: Tensor | None, fuses: bool
    ) -> State:
        """Runs forwards. Returns all hidden states, then the state at each sequence's end."""
        steps = x.shape[0]
        if steps == 0:
            return x.new_zeros(0, *state[0].shape), *map(torch.zeros_like, state)
        # The kernels need the gates reordered, which costs more than a single step does. They run
        # on through padding, so they cannot give the cell state where a sequence ends.
        # vmap has no rule for them.
        fuses = fuses and steps > 1 and cell.P is None and (lengths is None or self.outputs < 3)
        # torch.compile cannot take the kernels, and torch.export ties them to one length.
        is_open = False
        if capturing.is_traced() and steps > 1:
            if not capturing.needs_one_graph():  # A graph break, as at nn.LSTM.
                eager: Any = torch.compiler.disable(self._sweep)
                return eager(cell, x, state, lengths, fuses)  # type: ignore[no-any-return]
            is_open = torch.compiler.is_dynamo_compiling() or capturing.is_symbolic(steps)
        if fuses and not is_open and not is_transforming():
            # cuDNN takes only contiguous states.
            y, *last = self.kernel(cell, x, tuple(part.contiguous()[None] for part in state))
            if lengths is None:
                return y, *(part.squeeze(0) for part in last)
            histories = [y]
        else:
            projected = self.product(x, cell.W)
            if cell.B is not None:
                projected = projected + self.input_bias(cell.B)
            kept = 1 if lengths is None else len(state)
            run = self._scanned if is_open else self._stepped
            state, histories = run(cell, projected, state, kept)
            if lengths is None:
                return histories[0], *state
        within = (torch.arange(steps, device=x.device)[:, None] < lengths)[..., None]
        histories = [torch.where(within, history, 0) for history in histories]
        ends = (lengths.long() - 1).clamp(min=0)[None, :, None].expand(1, *state[0].shape)
        return histories[0], *(history.gather(0, ends)[0] for history in histories)

    def _stepped(self, cell: Cell, projected: Tensor, state: State, kept: int) -> tuple[Any, Any]:
        """The last state, and the history of its first `kept` parts."""
        states = []
        for gates in projected.unbind():
            state = self.step(cell, gates, state)
            states.append(state)
        return state, [torch.stack([each[i] for each in states]) for i in range(kept)]

    def _scanned(self, cell: Cell, projected: Tensor, state: State, kept: int) -> tuple[Any, Any]:
        def step(state: Any, gates: Any) -> Any:
            following = self.step(cell, gates[0], state)
            return following, following[:kept]

        return capturing.scan(step, state, [projected])

    def kernel_arguments(
        self, cell: Cell
    ) -> tuple[list[Tensor], bool, int, float, bool, bool, bool]:
        """What torch.lstm and its kin take after the state, for one layer and one direction."""
        weights = [cell.W, cell.R, *(() if cell.B is None else cell.B.chunk(2))]
        order = self.torch_gate_order
        if len(order) > 1:
            gates = [weight.chunk(len(order)) for weight in weights]
            weights = [torch.cat([parts[i] for i in order]) for parts in gates]
        if cell.W.is_cuda:  # cuDNN would copy them into one block itself, with a warning.
            block = torch.cat([weight.flatten() for weight in weights])
            pieces = block.split([weight.numel() for weight in weights])
            weights = [piece.view(w.shape) for piece, w in zip(pieces, weights, strict=True)]
        # cuDNN has a backward pass only in training mode, which without dropout is no different.
        return weights, cell.B is not None, 1, 0.0, torch.is_grad_enabled(), False, False


def in_onnx_order(weight: Tensor, torch_gate_order: tuple[int, ...]) -> Tensor:
    """A weight or a bias of one of torch's layers."""
    gates = weight.chunk(len(torch_gate_order))
    return torch.cat([gates[torch_gate_order.index(i)] for i in range(len(gates))])


def _stack(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0].unsqueeze(dim) if len(parts) == 1 else torch.stack(parts, dim)


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Turns each sequence round, and leaves its padding where it is."""
    if lengths is None:
        return x.flip(0)
    time = torch.arange(x.shape[0], device=x.device)[:, None]
    source = torch.where(time < lengths, lengths - 1 - time, time)
    return x.gather(0, source[..., None].expand_as(x))


@op
class RNN(Recurrent):
    activations: tuple[str, ...] | None = ("Tanh", "Tanh")

    usual_activations = ("tanh",)
    torch_gate_order = (0,)

    def has_kernel(self, activations: tuple[str, ...]) -> bool:
        return activations[0] in ("tanh", "relu")

    def kernel(self, cell: Cell, x: Tensor, state: State) -> State:
        function = torch.rnn_tanh if cell.activations[0].name == "tanh" else torch.rnn_relu
        return function(x, state[0], *self.kernel_arguments(cell))

    def step(self, cell: Cell, gates: Tensor, state: State) -> State:
        return (cell.activations[0](gates + self.product(state[0], cell.R), self.clip),)


@op
class GRU(Recurrent):
    """torch's kernel is the one with `linear_before_reset`."""

    linear_before_reset: int = 0

    usual_activations = ("sigmoid", "tanh")
    torch_gate_order = (1, 0, 2)

    def has_kernel(self, activations: tuple[str, ...]) -> bool:
        return bool(self.linear_before_reset) and activations == self.usual_activations

    def kernel(self, cell: Cell, x: Tensor, state: State) -> State:
        return torch.gru(x, state[0], *self.kernel_arguments(cell))

    def input_bias(self, B: Tensor) -> Tensor:
        return B.chunk(2)[0] if self.linear_before_reset else super().input_bias(B)

    def step(self, cell: Cell, gates: Tensor, state: State) -> State:
        (f, g), (h,) = cell.activations, state
        sizes = [2 * h.shape[1], h.shape[1]]
        input_gates, candidate = gates.split(sizes, 1)
        if self.linear_before_reset:
            recurrent = self.product(h, cell.R)
            if cell.B is not None:
                recurrent = recurrent + cell.B.chunk(2)[1]
            hidden_gates, memory = recurrent.split(sizes, 1)
            update, reset = f(input_gates + hidden_gates, self.clip).chunk(2, 1)
            memory = reset * memory
        else:
            gate_weight, memory_weight = cell.R.split(sizes)
            update, reset = f(input_gates + self.product(h, gate_weight), self.clip).chunk(2, 1)
            memory = self.product(reset * h, memory_weight)
        candidate = g(candidate + memory, self.clip)
        return (candidate.addcmul(update, h - candidate),)


@op
class LSTM(Recurrent):
    """`clip` bounds the four gates' inputs. As in onnxruntime, it spares the cell state."""

    input_forget: int = 0
    outputs: int = 3

    usual_activations = ("sigmoid", "tanh", "tanh")
    torch_gate_order = (0, 2, 3, 1)

    def forward(
        self,
        X: Tensor,
        W: Tensor,
        R: Tensor,
        B: Tensor | None = None,
        sequence_lens: Tensor | None = None,
        initial_h: Tensor | None = None,
        initial_c: Tensor | None = None,
        P: Tensor | None = None,
    ) -> Any:
        return self.run(X, W, R, B, sequence_lens, (initial_h, initial_c), P)

    def has_kernel(self, activations: tuple[str, ...]) -> bool:
        return not self.input_forget and activations == self.usual_activations

    def kernel(self, cell: Cell, x: Tensor, state: State) -> State:
        return torch.lstm(x, state, *self.kernel_arguments(cell))

    def step(self, cell: Cell, gates: Tensor, state: State) -> State:
        (f, g, squash), (h, c), clip = cell.activations, state, self.clip
        admit, output, forget, candidate = (gates + self.product(h, cell.R)).chunk(4, 1)
        peepholes = () if cell.P is None else cell.P.chunk(3)
        if peepholes:
            admit, forget = admit.addcmul(peepholes[0], c), forget.addcmul(peepholes[2], c)
        admit = f(admit, clip)
        forget = 1 - admit if self.input_forget else f(forget, clip)
        c = (forget * c).addcmul(admit, g(candidate, clip))
        if peepholes:
            output = output.addcmul(peepholes[1], c)
        return f(output, clip) * squash(c), c
