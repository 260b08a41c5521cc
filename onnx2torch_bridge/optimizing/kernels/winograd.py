"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3).

Each 6x6 tile of the input is transformed, multiplied by the transformed weights, and transformed
back into a 4x4 tile of the output. The transforms are many elementwise steps, so this pays only
with them compiled. Tensors here are (batch, height, width, channels).
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from math import ceil, gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import onednn
from ..backends.inductor import Compiled
from ..replay.cache import BoundedCache
from .pointwise import Activation

_TILE, _SPAN = 4, 6
_PRODUCTS = onednn.Geometry((0, 0), (1, 1), (1, 1), groups=_SPAN * _SPAN)
"""The 36 matrix products, as one grouped 1x1 convolution."""
_A, _B = 0.625, 1.5
"""The points are 0, +-A, +-B and infinity. These round less than the textbook's 1 and 2."""
_BAND_BYTES = 8 << 20
"""How much transformed data is in flight at once, so that it stays in the cache."""

_transforms: BoundedCache[Callable[..., Any]] = BoundedCache(256)
"""Layers of the same sizes share their compiled code."""


def suits(weight: Tensor) -> bool:
    """With few channels, the transforms cost what the products save."""
    is_3x3 = weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= 32
    return is_3x3 and weight.dtype == torch.float32 and weight.is_cpu


def pays(output_shape: Sequence[int]) -> bool:
    """There are four times the weights to read, which takes enough well-filled tiles."""
    batch, _, height, width = output_shape
    tiles = batch * ceil(height / _TILE) * ceil(width / _TILE)
    return tiles >= 16 and 2 * batch * height * width >= tiles * _TILE * _TILE


class Winograd:
    """One layer, for a contiguous input of one shape. It works through it in equal bands."""

    def __init__(
        self,
        shape: Sequence[int],
        weight: Tensor,
        bias: Tensor | None,
        padding: Sequence[int],
        activation: Activation | None,
        packed: onednn.PackedWeights,
    ) -> None:
        batch, height, width, channels = shape
        rows, columns = height + 2 * padding[0] - 2, width + 2 * padding[1] - 2
        self._shape = (batch, rows, columns, len(weight))
        self._bias = weight.new_zeros(len(weight)) if bias is None else bias
        down, across = ceil(rows / _TILE), ceil(columns / _TILE)
        self._margins = (padding[1], padding[1] + across * _TILE - columns)
        self._activation = activation

        # Every band reads all the weights, so it has to be larger than they are.
        room = max(_BAND_BYTES, 8 * weight.nbytes)
        row_bytes = across * _SPAN * _SPAN * (channels + len(weight)) * weight.itemsize
        tall = _even_share(down, room // row_bytes)
        tall += tall % 2 if tall < down else 0  # Rows are what threads share.
        images = _even_share(batch, room // (row_bytes * down))
        self._bands = [
            (some, lines, *_source_rows(lines.start - padding[0], tall, height))
            for some in _covering(batch, images)
            for lines in _covering(rows, min(tall * _TILE, rows))
        ]
        # oneDNN shares images out among its threads first. With one each, a thread multiplies the
        # tiles that it has just transformed, but reads all the weights.
        count = images * tall * across
        is_mostly_data = count * (channels + len(weight)) >= 6 * channels * len(weight)
        shares = gcd(count, torch.get_num_threads()) if is_mostly_data else 1
        self._tiles = (shares, 1, count // shares, -1)
        tiles = (self._tiles[0], _SPAN * _SPAN * channels, *self._tiles[1:3])
        self._matrices = packed.for_convolution(lambda: _transformed(weight), _PRODUCTS, tiles)
        self._into: Any = None
        self._out_of: Any = None

    def __call__(self, x: Tensor, *residual: Tensor) -> Tensor:
        y = x.new_empty(self._shape)
        for some, lines, sources, is_inside in self._bands:
            args: tuple[Tensor, ...] = (x[some], sources, is_inside)
            self._into = self._into or _compiled(_into_tiles, self._margins, args)
            (tiles,) = self._into(*args)
            image = tiles.view(self._tiles).movedim(3, 1)
            products = onednn.convolve(self._matrices, None, _PRODUCTS, onednn.NO_POST_OP, image)
            args = (
                _factors(),
                products.movedim(1, 3).view(*tiles.shape[:3], -1),
                self._bias,
                *(t[some, lines] for t in (y, *residual)),
            )
            self._out_of = self._out_of or _compiled(_out_of_tiles, self._activation, args)
            self._out_of(*args)
        return y


def _even_share(total: int, most: int) -> int:
    return ceil(total / ceil(total / max(most, 1)))


def _covering(total: int, size: int) -> list[slice]:
    """Slices of one size, so that they share their code. The last may overlap another."""
    starts = (min(start, total - size) for start in range(0, total, size))
    return [slice(start, start + size) for start in starts]


def _source_rows(top: int, tiles: int, height: int) -> tuple[Tensor, Tensor]:
    """The row of the input for each row of each tile, and whether it is not in the padding."""
    rows = torch.arange(top, top + tiles * _TILE + 2, device="cpu").unfold(0, _SPAN, _TILE).t()
    inside = rows.clamp(0, height - 1).contiguous()
    return inside, (rows == inside).float().contiguous()


def _compiled(function: Callable[..., Any], setting: Any, args: Sequence[Tensor]) -> Any:
    key = (function, setting, torch.get_num_threads(), *((x.shape, x.stride()) for x in args))
    return _transforms.fetch(key, lambda: Compiled(partial(function, setting)))


def _into_tiles(
    margins: tuple[int, int], x: Tensor, sources: Tensor, is_inside: Tensor
) -> tuple[Tensor]:
    # One axis at a time is a tenth of the steps to compile, and runs faster too.
    lines = [x[:, sources[i]] * is_inside[i, :, None, None] for i in range(_SPAN)]
    rows = F.pad(torch.stack(_into_tile(lines), 2), (0, 0, *margins))
    columns = rows.unfold(3, _SPAN, _TILE).transpose(2, 3).unbind(-1)
    return (torch.stack(_into_tile(columns), 4).flatten(3),)


def _out_of_tiles(
    activation: Activation | None,
    factors: Tensor,
    products: Tensor,
    bias: Tensor,
    y: Tensor,
    *residual: Tensor,
) -> tuple[()]:
    rows = torch.stack(_out_of_tile(products.unflatten(3, (_SPAN, _SPAN, -1)).unbind(3)), 2)
    # As one sum, the second pass goes straight into `y`.
    tiles = reduce(torch.add, [rows[..., i, None, :] * factors[i] for i in range(_SPAN)])
    image = tiles.flatten(3, 4).flatten(1, 2)
    total = sum(residual, image[:, : y.shape[1], : y.shape[2]] + bias)
    y.copy_(activation.apply(total, in_place=False) if activation else total)
    return ()


def _into_tile(d: Sequence[Tensor]) -> list[Tensor]:
    aa, bb = _A * _A, _B * _B
    ends = [aa * bb * d[i] - (aa + bb) * d[i + 2] + d[i + 4] for i in (0, 1)]
    even_a, odd_a = d[4] - bb * d[2], _A * (d[3] - bb * d[1])
    even_b, odd_b = d[4] - aa * d[2], _B * (d[3] - aa * d[1])
    return [ends[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, ends[1]]


def _out_of_tile(m: Sequence[Tensor]) -> list[Tensor]:
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        _A * odd_a + _B * odd_b,
        _A**2 * even_a + _B**2 * even_b,
        _A**3 * odd_a + _B**3 * odd_b + m[5],
    ]


def _transformed(weight: Tensor) -> Tensor:
    inner = [
        [p**power / (2 * p * p * (p * p - q * q)) for power in range(3)]
        for p, q in ((_A, _B), (-_A, _B), (_B, _A), (-_B, _A))
    ]
    g = weight.new_tensor([[1 / (_A * _B) ** 2, 0, 0], *inner, [0, 0, 1]], dtype=torch.float64)
    matrices = torch.kron(g, g) @ weight.reshape(-1, 9).double().t()
    return matrices.float().reshape(-1, weight.shape[1], 1, 1)


@cache
def _factors() -> Tensor:
    """What each product adds to each place of a tile."""
    units = torch.eye(_SPAN, dtype=torch.float32, device="cpu").unbind()
    return torch.stack(_out_of_tile(units), 1).unsqueeze(2)
