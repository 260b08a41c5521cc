"""A linear layer on torch's plain product, which needs neither packed weights nor code per size."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import onednn
from .pointwise import may_overwrite

LEAST_HEAVY = 1 << 17
"""From so many weights on, reading a matrix is a large part of a product with few rows."""
_MOST_TRANSPOSED = 1 << 23
"""A larger matrix gains little, and may share its memory with an embedding table."""
_MOST_SPLIT_ROWS = 256
_NARROWEST_PART = 48


def laid_out(matrix: Tensor) -> Tensor:
    """With the outputs side by side in memory, which MKL reads up to a fifth faster."""
    is_plain = matrix.is_cpu and matrix.dtype == torch.float32 and onednn.has_level_blas()
    return matrix.t().contiguous().t() if is_plain and matrix.numel() < _MOST_TRANSPOSED else matrix


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As F.linear. Each of MKL's threads would read the whole of a heavy matrix, so with few rows
    the outputs are split into parts, and a batched product gives each part to one thread."""
    x, (outputs, inputs) = x.contiguous(), weight.shape
    is_heavy = outputs * inputs >= LEAST_HEAVY and x.ndim > 1 and x.shape[-1] == inputs
    if not (is_heavy and 0 < x.numel() <= _MOST_SPLIT_ROWS * inputs and _runs_on_mkl(x, weight)):
        return F.linear(x, weight, bias)
    count = _part_count(outputs, torch.get_num_threads())
    if count == 1:
        return F.linear(x, weight, bias)
    rows = x.view(1, -1, inputs).expand(count, -1, -1)
    parts = torch.bmm(rows, weight.view(count, -1, inputs).mT).transpose(0, 1)
    if bias is None:
        return parts.reshape(*x.shape[:-1], outputs)
    y = torch.add(parts, bias.view(count, -1), out=parts.new_empty(parts.shape))
    return y.view(*x.shape[:-1], outputs)


def _runs_on_mkl(x: Tensor, weight: Tensor) -> bool:
    is_float = x.is_cpu and x.dtype == weight.dtype == torch.float32
    return is_float and onednn.has_level_blas() and may_overwrite(x)  # As `out=` requires.


@lru_cache(256)
def _part_count(outputs: int, threads: int) -> int:
    """Every thread gets as many parts as the next."""
    counts = (2 * threads, threads) if threads > 1 else ()
    return next((n for n in counts if outputs % n == 0 and outputs // n >= _NARROWEST_PART), 1)
