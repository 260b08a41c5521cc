"""MatMulNBits on weights that are packed once for torch's kernels, and keep their few bits."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ...ops.quantized.block_quantization import MatMulNBits
from ...ops.tensor.bit_packing import split_bytes
from ..backends import onednn
from ..backends import quantized_operators as operators
from ..replay.cache import BoundedCache
from ..replay.recording import as_one_step, unrecorded
from .base import Product, joined

_WEIGHTS_IN_A_SLICE = 1 << 21
_MOST_SUMMED_ROWS = 3
"""For more rows than this, it is quicker to decode the weights and multiply."""


@dataclass(eq=False, kw_only=True)
class BlockProduct(Product):
    """Each tensor has a row for each output. The blocks are whole."""

    plain: MatMulNBits
    data: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None
    _packed: BoundedCache[Any] = field(init=False, default_factory=lambda: BoundedCache(1))
    blocks_compilation = True

    def __call__(self, x: Tensor) -> Tensor:
        shape, op = x.shape, self.plain
        if x.dtype != torch.float32 or shape[-1] != op.K or 0 in shape:
            return op.forward(x, self.data, self.scales, self.zero_points, None, self.bias)
        if (packed := self._packed.get(())) is None:
            with unrecorded():
                packed = self._packed.put((), self.pack())
        y = self.multiply(x.reshape(-1, op.K), packed).view(*shape[:-1], -1)
        return y if self.bias is None else y.add_(self.bias)

    def sibling_key(self) -> Any:
        op, zero_type = self.plain, getattr(self.zero_points, "dtype", None)
        return op.K, op.bits, op.block_size, op.accuracy_level, zero_type, self.bias is None

    def merged(self, siblings: list[Self]) -> tuple[Self, list[int]]:
        widths = [each.plain.N for each in siblings]
        plain = MatMulNBits(**{**self.plain.keywords(), "N": sum(widths)})
        fields = joined(siblings, "data", "scales", "zero_points", "bias")
        return replace(self, plain=plain, **fields), widths

    def pack(self) -> Any:
        raise NotImplementedError

    def multiply(self, rows: Tensor, packed: Any) -> Tensor:
        raise NotImplementedError

    def shifts(self) -> Tensor:
        """A weight is (code - middle) * scale + shift."""
        middle = 1 << (self.plain.bits - 1)
        return (middle - self.plain._zeros(self.zero_points, self.scales)) * self.scales


class RoundedBlockProduct(BlockProduct):
    """For 4 bits, where the node lets its input be rounded to int8. This rounds to bfloat16."""

    def pack(self) -> tuple[Tensor, int, Tensor]:
        table = torch.stack((self.scales.t(), self.shifts().t()), 2).bfloat16().contiguous()
        return operators.pack_int4(split_bytes(self.data, 4)), self.plain.block_size, table

    def multiply(self, rows: Tensor, packed: Any) -> Tensor:
        return operators.int4_linear(rows.bfloat16().contiguous(), *packed).float()


class ExactBlockProduct(BlockProduct):
    """For 4 or 8 bits, in float32. The codes are held with a row for each input."""

    def pack(self) -> tuple[Tensor, list[tuple[Tensor, Tensor]], Tensor | None]:
        op = self.plain
        width = max(_WEIGHTS_IN_A_SLICE // op.K // 64, 1) * 64
        slices = [
            (
                operators.pack_rows(split_bytes(data, op.bits).t(), op.bits, 1 << (op.bits - 1)),
                scales.t().contiguous(),
            )
            for data, scales in zip(self.data.split(width), self.scales.split(width), strict=True)
        ]
        inputs = torch.arange(op.K, dtype=torch.int32, device="cpu")
        return inputs, slices, None if self.zero_points is None else self.shifts().t()

    def multiply(self, rows: Tensor, packed: Any) -> Tensor:
        inputs, slices, shifts = packed
        count, bits, blocks = len(rows), self.plain.bits, self.plain.blocks
        parts = []
        if count <= _MOST_SUMMED_ROWS:
            starts = torch.arange(0, rows.numel(), self.plain.block_size, device="cpu").int()
            runs = (inputs if count == 1 else inputs.repeat(count), starts, rows.ravel())
            for codes, scales in slices:
                sums = operators.sum_rows(codes, bits, *runs).view(count, blocks, -1)
                parts.append(sums.mul_(scales).sum(1))
        else:
            for codes, scales in slices:
                # As one step, or a recording would keep the decoded weights.
                parts.append(
                    as_one_step(partial(_decoded_product, bits), rows, codes, scales, inputs)
                )
        y = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return y if shifts is None else y.addmm_(rows.unflatten(1, (blocks, -1)).sum(2), shifts)


def _decoded_product(
    bits: int, rows: Tensor, codes: Tensor, scales: Tensor, inputs: Tensor
) -> Tensor:
    weight = operators.sum_rows(codes, bits, inputs, inputs, None)
    weight.view(len(scales), -1, scales.shape[1]).mul_(scales.unsqueeze(1))
    if not onednn.supports(rows, weight):
        return rows @ weight
    return onednn.linear(weight.t(), None, onednn.NO_POST_OP, rows.contiguous())
