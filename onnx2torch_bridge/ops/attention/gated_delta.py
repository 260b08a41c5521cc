"""onnxruntime's linear attention and its gates, as in Qwen3.5."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, HostInts, Op, check_choice, op
from ..nn.microsoft_convolution import as_state_window, check_state_window
from ..precision import widened
from .linear_attention import Recurrence
from .scaled_dot_product import merge_heads, split_heads


@op(domain=MICROSOFT, name="LinearAttention")
class MicrosoftLinearAttention(Recurrence):
    """`kv_num_heads` counts the values' heads. Queries may have more or fewer, and keys fewer."""

    kv_num_heads: int
    q_num_heads: int
    state_window: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_state_window(self.state_window)
        fewer, more = sorted((self.q_num_heads, self.kv_num_heads))
        if fewer < 1 or more % fewer:
            raise ValueError("one of q_num_heads and kv_num_heads must be a multiple of the other")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        past_state: Tensor | None = None,
        decay: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        q, v = split_heads(query, self.q_num_heads), split_heads(value, self.kv_num_heads)
        k = split_heads(key, key.shape[2] // q.shape[3])
        if past_state is not None and self.state_window:
            past_state = past_state[-1]
        y, state, history = self.scan(q, k, v, past_state, decay, beta, self.state_window)
        output = merge_heads(y).to(query.dtype)
        if self.outputs == 1:
            return output
        if self.state_window:
            state = as_state_window(history.movedim(2, 0), self.state_window)
        return output, state.to(query.dtype if past_state is None else past_state.dtype)


@op(domain=MICROSOFT)
class LinearAttentionGate(Op):
    """Makes LinearAttention's `decay` from `a`, and its `beta` from `b`."""

    outputs: int = 1

    fresh = True

    def forward(
        self, a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        decay = (decay_scale * functional.softplus(widened(a) + dt_bias)).to(a.dtype)
        if self.outputs == 1:
            return decay
        if b is None:
            raise ValueError("the output beta needs the input b")
        return decay, b.sigmoid()


@op(domain=MICROSOFT)
class GatedDeltaNet(Recurrence):
    """LinearAttention with its gates built in. Its state is (batch, heads, value, key).

    Tokens lie along a batch and a sequence axis, or along one axis that `cu_seqlens` divides.
    """

    beta_activation: str = "none"
    gate_activation: str = "none"
    gate_lower_bound: float = -5.0
    qk_l2_norm: int = 0
    state_update_capacity: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("beta_activation", self.beta_activation, "none", "sigmoid")
        activations = ("none", "softplus", "qwen", "sigmoid", "kda")
        check_choice("gate_activation", self.gate_activation, *activations)
        check_choice("state_update_capacity", self.state_update_capacity, 0)
        if self.outputs > 2:
            raise ValueError("the output state_update is not supported")

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        cu_seqlens: HostInts | None = None,
        decay: Tensor | None = None,
        beta: Tensor | None = None,
        initial_state: Tensor | None = None,
        a_log: Tensor | None = None,
        dt_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        if key is None or value is None:
            query, key, value = _unpacked(query, initial_state)
        q, k = (_unit_length(x) if self.qk_l2_norm else x for x in (query, key))
        token_axes = value.ndim - 2
        if decay is not None:
            by_head = decay.unsqueeze(-1) if decay.ndim < value.ndim else decay
            decay = self._log_decay(widened(by_head), a_log, dt_bias).flatten(-2)
        if beta is not None and self.beta_activation == "sigmoid":
            beta = widened(beta).sigmoid()

        by_token = (q, k, value, decay, beta)
        if cu_seqlens is not None:
            y, state = self._scan_each(by_token, cu_seqlens, initial_state)
        elif token_axes == 2:
            y, state = self._scan_batch(by_token, initial_state)
        elif initial_state is not None:
            sizes = (initial_state.shape[0], -1)
            batch = tuple(None if x is None else torch.unflatten(x, 0, sizes) for x in by_token)
            y, state = self._scan_batch(batch, initial_state)
        else:
            raise ValueError("without a batch axis, it needs cu_seqlens or initial_state")
        output = y.reshape(value.shape).to(value.dtype)
        return output if self.outputs == 1 else (output, state)

    def _log_decay(self, decay: Tensor, a_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
        if self.gate_activation == "none":
            return decay
        if a_log is None or dt_bias is None:
            raise ValueError("gate_activation needs a_log and dt_bias")
        rate, shifted = a_log.exp().unsqueeze(1), decay + dt_bias.reshape(a_log.shape[0], -1)
        if self.gate_activation in ("softplus", "qwen"):
            return -rate * functional.softplus(shifted)
        return self.gate_lower_bound * torch.sigmoid(rate * shifted)

    def _scan_batch(
        self, by_token: tuple[Tensor | None, ...], state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2) for x in by_token[:3] if x is not None)
        decay, beta = by_token[3:]
        y, state, _ = self.scan(q, k, v, None if state is None else state.mT, decay, beta)
        return y.transpose(1, 2), state.mT

    def _scan_each(
        self, by_token: tuple[Tensor | None, ...], bounds: tuple[int, ...], states: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        results = [
            self._scan_batch(
                tuple(None if x is None else x[None, start:end] for x in by_token),
                None if states is None else states[None, sample],
            )
            for sample, (start, end) in enumerate(pairwise(bounds))
        ]
        return torch.cat([y for y, _ in results], 1), torch.cat([state for _, state in results])


def _unit_length(x: Tensor) -> Tensor:
    x = widened(x)
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-12)


def _unpacked(qkv: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Only the state tells the heads' sizes."""
    if state is None:
        raise ValueError("without key and value, it needs initial_state")
    _, heads, value_width, key_width = state.shape
    keys = (qkv.shape[-1] - heads * value_width) // 2
    q, k, v = qkv.split_with_sizes((keys, keys, heads * value_width), -1)
    key_sizes = (keys // key_width, key_width)
    return (
        torch.unflatten(q, -1, key_sizes),
        torch.unflatten(k, -1, key_sizes),
        torch.unflatten(v, -1, (heads, value_width)),
    )
