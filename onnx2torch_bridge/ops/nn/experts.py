"""onnxruntime's mixture of experts: each token passes through the few that its router picks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, Op, check_choice, op
from ..control_flow.capturing import needs_one_graph
from ..precision import widened
from ..torch_internals import is_transforming
from ..tracing import is_jit_tracing
from .activations import swish
from .windows import check_positive

Layer = Callable[[int, Tensor], Tensor]
"""One linear layer of every expert. It takes the expert's number and its tokens."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "identity": lambda x: x,
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "silu": functional.silu,
}
_MIXER_JITTER = 0.01


class Mixture(Op):
    """An expert is fc2(activation(fc1(x)) * fc3(x)). With `swiglu_fusion`, fc1 also holds fc3."""

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    """1 interleaves the rows of fc1 and fc3, and 2 puts one after the other."""
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    fresh = reads_data = True

    def __post_init__(self) -> None:
        check_choice("activation_type", self.activation_type, *_ACTIVATIONS, "swiglu", "geglu")
        check_choice("swiglu_fusion", self.swiglu_fusion, 0, 1, 2)
        check_positive("k", self.k)
        if self.use_sparse_mixer and (self.k != 2 or self.normalize_routing_weights):
            raise ValueError("use_sparse_mixer needs k=2 and normalize_routing_weights=0")

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, its `k` experts' shares and their numbers."""
        logits = widened(logits)
        best, chosen = logits.topk(self.k, 1)
        if self.use_sparse_mixer:
            without_first = logits.scatter(1, chosen[:, :1], -math.inf)
            shares = (_mixer_share(logits, best[:, :1]), _mixer_share(without_first, best[:, 1:]))
            return torch.cat(shares, 1), chosen
        if self.normalize_routing_weights:
            return best.softmax(1), chosen
        return logits.softmax(1).gather(1, chosen), chosen

    def mix(
        self,
        input: Tensor,
        routing: tuple[Tensor, Tensor],
        experts: int,
        layers: tuple[Layer, Layer, Layer | None],
    ) -> Tensor:
        (shares, chosen), (fc1, fc2, fc3) = routing, layers
        tokens = input.flatten(0, -2)
        if chosen.shape[0] != tokens.shape[0]:
            raise ValueError(f"router_probs has {chosen.shape[0]} rows for {len(tokens)} tokens")

        def run(expert: int, x: Tensor) -> Tensor:
            return fc2(expert, self._activate(fc1(expert, x), fc3 and fc3(expert, x)))

        total = torch.zeros_like(widened(tokens))
        if _must_hold_for_any_routing():
            for expert in range(experts):
                is_mine = chosen == expert
                share = (shares * is_mine).sum(1, keepdim=True)
                total = total + run(expert, tokens).where(is_mine.any(1, keepdim=True), 0) * share
        else:
            for expert in chosen.unique().tolist():
                rows, places = torch.where(chosen == expert)
                total.index_add_(0, rows, run(expert, tokens[rows]) * shares[rows, places, None])
        return total.to(input.dtype).reshape(input.shape)

    def _activate(self, x: Tensor, factor: Tensor | None) -> Tensor:
        if self.activation_type in _ACTIVATIONS:
            y = _ACTIVATIONS[self.activation_type](x)
            return y if factor is None else y * factor
        if (factor is None) != bool(self.swiglu_fusion):
            raise ValueError(f"{self.activation_type} takes one of swiglu_fusion and fc3")
        if factor is None:
            x, factor = (x[:, ::2], x[:, 1::2]) if self.swiglu_fusion == 1 else x.chunk(2, 1)
        if self.activation_type == "geglu":
            return _ACTIVATIONS["gelu"](x) * factor
        limit = min(self.swiglu_limit, torch.finfo(x.dtype).max)
        if self.swiglu_limit_after_activation:
            gate = swish(x, self.activation_alpha).clamp(max=limit)
        else:
            gate = swish(x.clamp(max=limit), self.activation_alpha)
        return gate * (factor.clamp(-limit, limit) + self.activation_beta)


def _must_hold_for_any_routing() -> bool:
    """Then every expert sees every token, since no value may be read."""
    return needs_one_graph() or is_transforming() or is_jit_tracing()


def _mixer_share(logits: Tensor, best: Tensor) -> Tensor:
    """Phi-3.5-MoE's: the best expert's softmax among those that come close to it."""
    is_far = best - logits > 2 * _MIXER_JITTER * torch.maximum(logits.abs(), best)
    return logits.masked_fill(is_far, -math.inf).softmax(1).amax(1, keepdim=True)


@op(domain=MICROSOFT)
class MoE(Mixture):
    """`router_probs` are logits, despite their name."""

    def forward(
        self,
        input: Tensor,
        router_probs: Tensor,
        fc1_weights: Tensor,
        fc1_bias: Tensor | None,
        fc2_weights: Tensor,
        fc2_bias: Tensor | None = None,
        fc3_weights: Tensor | None = None,
        fc3_bias: Tensor | None = None,
    ) -> Tensor:
        fc3 = None if fc3_weights is None else _layer(fc3_weights, fc3_bias)
        layers = (_layer(fc1_weights, fc1_bias), _layer(fc2_weights, fc2_bias), fc3)
        return self.mix(input, self.route(router_probs), fc1_weights.shape[0], layers)


def _layer(weights: Tensor, biases: Tensor | None) -> Layer:
    # Indexing would make a gradient of the whole stack's size for each expert.
    matrices = weights.unbind()

    def project(expert: int, x: Tensor) -> Tensor:
        # Older files declare the two sizes the other way round, over the same memory.
        matrix = matrices[expert].reshape(-1, x.shape[1])
        return functional.linear(x, matrix, None if biases is None else biases[expert])

    return project


@op(domain=MICROSOFT)
class GatedAdd(Op):
    """Adds a shared expert's result `y`. With `gate_weight`, the gate is projected first."""

    fresh = True

    def forward(
        self, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None
    ) -> Tensor:
        return x + y * (gate if gate_weight is None else torch.sigmoid(gate @ gate_weight))
