"""Rotary position embeddings."""

import torch
from torch import Tensor
from torch.nn import functional

from ..base import MICROSOFT, Fixed, Op, check_choice, op
from .scaled_dot_product import merge_heads, split_heads


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int | None) -> Tensor:
    """Turns pairs from the front of each head. The tables are (batch, length, pairs)."""
    pairs = cos.shape[2]
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    if interleaved:
        real, imaginary = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary = x[..., :pairs], x[..., pairs : 2 * pairs]
    halves = (real * cos - imaginary * sin, real * sin + imaginary * cos)
    turned = torch.stack(halves, 4).flatten(3) if interleaved else torch.cat(halves, 3)
    return turned if 2 * pairs == x.shape[3] else torch.cat((turned, x[..., 2 * pairs :]), 3)


def rows_at(positions: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return functional.embedding(positions, cos), functional.embedding(positions, sin)


def counted_from(start: Tensor, length: int) -> Tensor:
    """A row of consecutive positions for each start."""
    return start.reshape(-1, 1) + torch.arange(length, device=start.device)


class _Rotary(Op):
    interleaved: int = 0
    num_heads: int | None = None
    rotary_embedding_dim: int = 0

    def turn(self, x: Tensor, cos: Tensor, sin: Tensor, heads: int | None) -> Tensor:
        if x.ndim == 3:
            if not heads:
                raise ValueError("an input of rank 3 needs num_heads")
            return merge_heads(self.turn(split_heads(x, heads), cos, sin, heads))
        width = self.rotary_embedding_dim or x.shape[3]
        if 2 * cos.shape[2] != width:
            raise ValueError(f"the tables have {cos.shape[2]} columns, to turn {width} elements")
        return rotate(x, cos, sin, self.interleaved)


@op
class RotaryEmbedding(_Rotary):
    """Without `position_ids`, the tables already have a row for each token."""

    def forward(
        self, x: Tensor, cos_cache: Fixed, sin_cache: Fixed, position_ids: Tensor | None = None
    ) -> Tensor:
        if position_ids is not None:
            cos_cache, sin_cache = rows_at(position_ids, cos_cache, sin_cache)
        return self.turn(x, cos_cache, sin_cache, self.num_heads)


@op(domain=MICROSOFT, name="RotaryEmbedding")
class MicrosoftRotaryEmbedding(_Rotary):
    """A lone position is that of the first token. The tables can stand in for `num_heads`."""

    is_packed_batching: int = 0
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("is_packed_batching", self.is_packed_batching, 0)
        check_choice("scale", self.scale, 1.0)
        if self.rotary_embedding_dim and not self.num_heads:
            raise ValueError("rotary_embedding_dim needs num_heads")

    def forward(
        self, input: Tensor, position_ids: Tensor, cos_cache: Fixed, sin_cache: Fixed
    ) -> Tensor:
        if position_ids.ndim < 2:
            position_ids = counted_from(position_ids.reshape(()), input.shape[-2])
        heads = self.num_heads or input.shape[-1] // (2 * cos_cache.shape[1])
        return self.turn(input, *rows_at(position_ids, cos_cache, sin_cache), heads)


@op(domain=MICROSOFT)
class MRotaryEmbedding(_Rotary):
    """A token has a time, a row and a column, and each turns its own section of the pairs."""

    is_packed_batching: int = 0
    mrope_layout: int = 0
    """0 puts the sections one after another, and 1 interleaves them."""
    mrope_section: tuple[int, ...]
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("is_packed_batching", self.is_packed_batching, 0)
        check_choice("mrope_layout", self.mrope_layout, 0, 1)
        if len(self.mrope_section) != 3 or min(self.mrope_section) < 0:
            raise ValueError(f"mrope_section is {self.mrope_section}, but must be three counts")

    def forward(
        self, input: Tensor, position_ids: Tensor, cos_cache: Fixed, sin_cache: Fixed
    ) -> Tensor:
        count = sum(self.mrope_section)
        if cos_cache.shape[1] != count:
            raise ValueError(f"mrope_section has {count} pairs, the tables {cos_cache.shape[1]}")
        pairs = torch.arange(count, device=input.device)
        positions = position_ids[self._sections(pairs)].movedim(0, 2)
        cos, sin = (table[positions, pairs] * self.scale for table in (cos_cache, sin_cache))
        return self.turn(input, cos, sin, self.num_heads)

    def _sections(self, pairs: Tensor) -> Tensor:
        """For each pair, 0 if the time turns it, 1 if the row does, and 2 if the column does."""
        times, rows, columns = self.mrope_section
        if self.mrope_layout == 0:
            return (pairs >= times).long() + (pairs >= times + rows)
        section = pairs % 3
        return section * (pairs // 3 < torch.where(section == 1, rows, columns))
