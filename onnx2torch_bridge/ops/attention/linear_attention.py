"""Recurrent linear attention, computed a chunk of tokens at a time."""

import torch
from torch import Tensor

from ..base import Op, check_choice, op
from ..precision import widened
from .scaled_dot_product import merge_heads, repeat_heads, split_heads

_LONGEST_CHUNK = 64
"""Memory grows with the square of a chunk's length."""


class Recurrence(Op):
    """For each token: state = exp(decay) * state + outer(key, update); output = query @ state."""

    chunk_size: int = 64
    scale: float = 0.0
    update_rule: str = "gated_delta"
    outputs: int = 2

    def __post_init__(self) -> None:
        check_choice("update_rule", self.update_rule, "linear", "gated", "delta", "gated_delta")

    def scan(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        state: Tensor | None,
        decay: Tensor | None,
        beta: Tensor | None,
        recorded: int = 0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the last state, and along axis 2 the states after the last `recorded` tokens.

        Each is in at least float32. `q`, `k` and `v` have their heads split, and the gates do not.
        """
        for word, name, given in (("gated", "decay", decay), ("delta", "beta", beta)):
            if (word in self.update_rule) == (given is None):
                verb = "needs" if given is None else "takes no"
                raise ValueError(f"the update rule {self.update_rule!r} {verb} {name}")
        v = widened(v)
        batch, heads, length, width = v.shape
        q, k = (repeat_heads(x.to(v), heads) for x in (q, k))
        logs = torch.zeros_like(v[..., :1]) if decay is None else split_heads(decay.to(v), heads)
        rates = None if beta is None else beta.to(v).transpose(1, 2).unsqueeze(3)
        state = v.new_zeros(batch, heads, k.shape[3], width) if state is None else state.to(v)

        # Each list starts with an empty piece, for a sequence without tokens.
        results = [q[:, :, :0] @ repeat_heads(state, q.shape[1])]
        history = [state.unsqueeze(2)[:, :, :0]]
        step = min(max(self.chunk_size, 1), _LONGEST_CHUNK)
        for start in range(0, length, step):
            part = (slice(None), slice(None), slice(start, start + step))
            chunk = _Chunk(state, k[part], logs[part])
            updates = v[part] if rates is None else chunk.corrections(v[part], rates[part])
            results.append(chunk.read(q[part], updates))
            first_recorded = max(length - recorded - start, 0)
            if recorded and first_recorded < updates.shape[2]:
                states = chunk.states(updates, first_recorded)
                history.append(states)
            else:
                states = chunk.states(updates, -1)
            state = states[:, :, -1]
        scale = self.scale or k.shape[3] ** -0.5
        return torch.cat(results, 2) * scale, state, torch.cat(history, 2)


@op
class LinearAttention(Recurrence):
    kv_num_heads: int
    q_num_heads: int
    v_num_heads: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        keys, most = self.kv_num_heads, self.v_num_heads or self.q_num_heads
        if min(keys, most) < 1 or most % keys:
            raise ValueError("the heads must be a positive multiple of kv_num_heads")
        if self.v_num_heads and self.q_num_heads != keys:
            raise ValueError("with v_num_heads, q_num_heads must equal kv_num_heads")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        past_state: Tensor | None = None,
        decay: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        q = split_heads(query, self.q_num_heads)
        k = split_heads(key, self.kv_num_heads)
        v = split_heads(value, self.v_num_heads or self.kv_num_heads)
        recorded = v.shape[2] if self.outputs > 2 else 0
        y, state, history = self.scan(q, k, v, past_state, decay, beta, recorded)
        output = merge_heads(y).to(query.dtype)
        if self.outputs == 1:
            return output
        dtype = query.dtype if past_state is None else past_state.dtype
        return (output, state.to(dtype), history.transpose(1, 2).to(dtype))[: self.outputs]


class _Chunk:
    """The recurrence unrolled: each state is the first one and all updates since, faded."""

    def __init__(self, state: Tensor, keys: Tensor, logs: Tensor) -> None:
        self.state, self.keys = state, keys
        self.state_fades = logs.cumsum(2).exp()
        order = torch.arange(keys.shape[2], device=keys.device)
        age = (order.unsqueeze(1) - order).unsqueeze(2)
        # Summing each span afresh, and not subtracting running sums, stands any decay, even -inf.
        spans = torch.where(age > 0, logs.unsqueeze(3), 0).cumsum(2)
        self.fades = torch.where(age >= 0, spans.exp(), 0)
        """What token i has left of token j's update, as (batch, heads, i, j, 1 or key width)."""

    def _overlaps(self, probes: Tensor) -> Tensor:
        keys, fades = (repeat_heads(x, probes.shape[1]) for x in (self.keys, self.fades))
        if fades.shape[4] == 1:
            return (probes @ keys.mT) * fades.squeeze(4)
        return ((fades * keys.unsqueeze(2)) @ probes.unsqueeze(4)).squeeze(4)

    def _recall(self, probes: Tensor) -> Tensor:
        fades, state = (repeat_heads(x, probes.shape[1]) for x in (self.state_fades, self.state))
        return (probes * fades) @ state

    def corrections(self, values: Tensor, rates: Tensor) -> Tensor:
        """The delta rule's updates. Each depends on those before it: a triangular system."""
        solution: Tensor = torch.linalg.solve_triangular(
            rates * self._overlaps(self.keys),
            rates * (values - self._recall(self.keys)),
            upper=False,
            unitriangular=True,
        )
        return solution

    def read(self, queries: Tensor, updates: Tensor) -> Tensor:
        updates = repeat_heads(updates, queries.shape[1])
        return self._recall(queries) + self._overlaps(queries) @ updates

    def states(self, updates: Tensor, first: int) -> Tensor:
        """The state after each token from `first` on."""
        kept = self.state_fades[:, :, first:].unsqueeze(4) * self.state.unsqueeze(2)
        return kept + (self.fades[:, :, first:] * self.keys.unsqueeze(2)).mT @ updates.unsqueeze(2)
