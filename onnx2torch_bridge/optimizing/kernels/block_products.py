"""MatMulNBits on weights that are packed once for torch's kernels, and keep their few bits."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...ops.quantized.block_quantization import MatMulNBits
from ...ops.tensor.bit_packing import split_bytes
from ..backends import onednn
from ..backends import quantized_operators as operators
from ..replay.recording import as_one_step
from .base import Kernel, Product, joined

_WEIGHTS_IN_A_SLICE = 1 << 21
_WEIGHTS_PACKED_AT_ONCE = 1 << 18
"""Packing takes each as an int32."""
_MOST_SUMMED_ROWS = 3
"""For more rows than this, it is quicker to decode the weights and multiply."""


@dataclass(eq=False, kw_only=True)
class BlockProduct(Product):
    """Each tensor has a row for each output. The blocks are whole. It is packed last."""

    plain: MatMulNBits
    data: Tensor
    scales: Tensor
    zero_points: Tensor | None
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.plain.forward(x, self.data, self.scales, self.zero_points, None, self.bias)

    def sibling_key(self) -> Any:
        op, zero_type = self.plain, getattr(self.zero_points, "dtype", None)
        settings = (op.K, op.bits, op.block_size, op.accuracy_level)
        return settings, op.N % operators.INT4_ROWS == 0, zero_type, self.bias is None

    def merged(self, siblings: list[Self]) -> tuple[Self, list[int]]:
        widths = [each.plain.N for each in siblings]
        plain = MatMulNBits(**{**self.plain.keywords(), "N": sum(widths)})
        fields = joined(siblings, "data", "scales", "zero_points", "bias")
        return replace(self, plain=plain, **fields), widths

    def shifts(self) -> Tensor:
        """A weight is (code - middle) * scale + shift."""
        middle = 1 << (self.plain.bits - 1)
        return (middle - self.plain._zeros(self.zero_points, self.scales)) * self.scales


class PackedBlockProduct(Kernel):
    """It is made from a BlockProduct, and keeps none of its plain weights."""

    fresh = True
    blocks_compilation = True

    def __init__(self, product: BlockProduct) -> None:
        self.plain, self.bias = product.plain, product.bias

    def __call__(self, x: Tensor) -> Tensor:
        *leading, depth = x.shape
        if depth != self.plain.K:
            raise ValueError(f"the input has {depth} columns, and the weight {self.plain.K} rows")
        if 0 in leading:
            return x.new_empty(*leading, self.plain.N)
        y = self.multiply(x.reshape(-1, depth)).view(*leading, -1)
        return y if self.bias is None else y.add_(self.bias)

    def multiply(self, rows: Tensor) -> Tensor:
        raise NotImplementedError


class RoundedBlockProduct(PackedBlockProduct):
    """For 4 bits, where the node lets its input be rounded to int8. This rounds to bfloat16."""

    def __init__(self, product: BlockProduct) -> None:
        super().__init__(product)
        op = self.plain
        self._processor = torch.backends.cpu.get_cpu_capability()
        self._codes = torch.empty_like(product.data, memory_format=torch.contiguous_format)
        rows = _rows_in(_WEIGHTS_PACKED_AT_ONCE, op.K)
        for packed, data in zip(self._codes.split(rows), product.data.split(rows), strict=True):
            packed.copy_(operators.pack_int4(split_bytes(data, 4)))
        self._table = product.scales.new_zeros(op.blocks, op.N, 2, dtype=torch.bfloat16)
        self._table[..., 0] = product.scales.t()
        if product.zero_points is not None:
            self._table[..., 1] = product.shifts().t()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_processor"] != torch.backends.cpu.get_cpu_capability():
            raise UnsupportedError(
                f"This optimized module's 4-bit weights are packed for {state['_processor']}. "
                "Load the converted model on this processor, and optimize it again."
            )
        vars(self).update(state)

    def multiply(self, rows: Tensor) -> Tensor:
        narrow = rows.bfloat16().contiguous()
        y = operators.int4_linear(narrow, self._codes, self.plain.block_size, self._table)
        return y.float()


class ExactBlockProduct(PackedBlockProduct):
    """For 4 or 8 bits, in float32. The codes are held with a row for each input."""

    def __init__(self, product: BlockProduct) -> None:
        super().__init__(product)
        op, width = self.plain, _rows_in(_WEIGHTS_IN_A_SLICE, self.plain.K)
        parts = zip(product.data.split(width), product.scales.split(width), strict=True)
        self._slices = [
            (
                operators.pack_rows(split_bytes(data, op.bits).t(), op.bits, 1 << (op.bits - 1)),
                scales.t().contiguous(),
            )
            for data, scales in parts
        ]
        self._inputs = torch.arange(op.K, dtype=torch.int32, device="cpu")
        self._shifts = None if product.zero_points is None else product.shifts().t()

    def multiply(self, rows: Tensor) -> Tensor:
        inputs, slices, shifts = self._inputs, self._slices, self._shifts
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


def _rows_in(weights: int, depth: int) -> int:
    return max(weights // depth // 64, 1) * 64


def _decoded_product(
    bits: int, rows: Tensor, codes: Tensor, scales: Tensor, inputs: Tensor
) -> Tensor:
    weight = operators.sum_rows(codes, bits, inputs, inputs, None)
    weight.view(len(scales), -1, scales.shape[1]).mul_(scales.unsqueeze(1))
    if not onednn.supports(rows, weight):
        return rows @ weight
    return onednn.linear(weight.t(), None, onednn.NO_POST_OP, rows.contiguous())
