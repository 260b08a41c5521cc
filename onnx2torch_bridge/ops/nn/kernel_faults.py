"""Where the CPU's kernels, most of them oneDNN 3.12's, crash or give wrong numbers.

Whatever chooses a kernel or a memory layout asks here first.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def misreads_one_column(strides: Sequence[int]) -> bool:
    """Whether a convolution with channels last may fail, if its input or result is one wide."""
    return strides[-1] > 1


def needs_row_major(strides: Sequence[int], channels: int) -> bool:
    """Images of one channel can pass for channels-last, as they do after a Transpose."""
    return len(strides) > 1 and channels == 1 and misreads_one_column(strides)


def has_empty_windows(
    kernel: Sequence[int], dilations: Sequence[int], padding: Sequence[int]
) -> bool:
    """With channels last, a convolution can crash on a window that lies wholly in the padding."""
    windows = zip(kernel, dilations, padding, strict=True)
    return any(pad > (size - 1) * gap for size, gap, pad in windows)


def loses_digits_with_channels_last(operator: str) -> bool:
    """torch's group_norm then sums squares, which fails where the mean dwarfs the spread."""
    return operator.startswith(("GroupNorm", "SkipGroupNorm", "InstanceNorm"))


def attention_drops_nan(keys: int) -> bool:
    """Without a mask, and with fewer keys than fill a vector, a row of NaN scores gives zeros."""
    return keys < 16


def sums_bytes_exactly(multiply: Callable[[Tensor, Tensor], Tensor], left: torch.dtype) -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, where they saturate silently."""
    largest = torch.iinfo(left).max
    a = torch.full((32, 32), largest, dtype=left, device="cpu")
    b = torch.full((32, 32), 127, dtype=torch.int8, device="cpu")
    return bool((multiply(a, b) == 32 * largest * 127).all())


def keeps_nan(layer: Callable[[Tensor], Tensor], dtype: torch.dtype) -> bool:
    """oneDNN's fused activations that clamp, ReLU among them, turn NaN into a bound."""
    return bool(
        layer(torch.full((1, 16, 1, 1), torch.nan, dtype=dtype, device="cpu")).isnan().all()
    )
