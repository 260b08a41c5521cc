"""oneDNN's float layers. Callers ask `supports` first."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ...ops.nn import kernel_faults
from ..replay.cache import BoundedCache
from ..replay.recording import unrecorded
from . import private

_LSTM_MODE = 2
_SHAPES_PER_LAYER = 32
_UNSET_BYTES = slice(108, 112)
"""A gap in the description of a layout, whose chance contents would tell equal layouts apart."""

Ints = Sequence[int]
PostOp = tuple[str, tuple[float, ...], str]
"""An activation by oneDNN's name for it, with its scalars and its algorithm."""
NO_POST_OP: PostOp = ("none", (), "")


def is_x86() -> bool:
    """On Arm the same operators go to other libraries, with other limits."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


@cache
def has_kernels(dtype: torch.dtype) -> bool:
    if not (is_x86() and torch.backends.mkldnn.is_available() and private.onednn()):
        return False
    if dtype == torch.bfloat16:
        return bool(private.onednn().has_bfloat16())
    if dtype == torch.float16:
        return bool(private.onednn().has_float16())
    return dtype == torch.float32


def supports(x: Tensor, weight: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.is_cpu
        and weight.is_cpu
        and x.dtype == weight.dtype
        and has_kernels(x.dtype)
        and x.numel() > 0
        and weight.numel() > 0
        and bool(torch.backends.mkldnn.enabled)
    )


def multiplies_faster(x: Tensor, weight: Tensor) -> bool:
    """Than torch's plain product, which needs neither packed weights nor code for each size.

    In float32 with AVX2 the two are level. MKL does not use AVX-512 on every maker's processors.
    """
    return (x.dtype != torch.float32 or not has_level_blas()) and supports(x, weight)


@cache
def has_level_blas() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()


def shortfall(size: int, steps: int) -> int:
    """How far it is to the next of `steps` sizes an octave, which is a power of two.

    oneDNN generates code for each size, and keeps a thousand such kernels of about 0.2 MB.
    """
    return -size % (1 << max(size.bit_length() - steps.bit_length(), 2))


@cache
def keeps_nan(post_op: PostOp, dtype: torch.dtype) -> bool:
    with unrecorded():
        weight = torch.ones(16, 16, 1, 1, dtype=dtype, device="cpu")
        geometry = Geometry((0, 0), (1, 1), (1, 1), 1)
        return kernel_faults.keeps_nan(partial(convolve, weight, None, geometry, post_op), dtype)


@dataclass(frozen=True)
class Geometry:
    """Of a convolution over two axes."""

    padding: Ints
    stride: Ints
    dilation: Ints
    groups: int
    output_padding: Ints | None = None
    """None unless it is transposed."""


class PackedWeights:
    """One layer's weights in the layouts that oneDNN wants. Copies of it start empty."""

    def __init__(self) -> None:
        self._by_shape: BoundedCache[Tensor] = BoundedCache(_SHAPES_PER_LAYER)
        self._by_batch: BoundedCache[list[Tensor]] = BoundedCache(2)
        self._by_layout: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> Any:
        return type(self), ()

    def for_linear(self, weight: Tensor) -> Tensor:
        """The layout for many rows is as fast for few."""
        return self._fetch((), lambda: private.onednn().pack_linear(weight.flatten(1), 64))

    def for_convolution(
        self, weight: Callable[[], Tensor], geometry: Geometry, shape: Ints
    ) -> Tensor:
        """The best layout depends on the input's size; with another, every call would repack."""
        rest = (geometry.stride, geometry.dilation, geometry.groups, list(shape))

        def pack() -> Any:
            image = weight()
            if geometry.output_padding is None:
                return private.onednn().pack_convolution(image, geometry.padding, *rest)
            return private.onednn().pack_transposed(
                image, geometry.padding, geometry.output_padding, *rest
            )

        return self._fetch(tuple(shape), pack)

    def for_lstm(self, weights: Callable[[], list[Tensor]], shape: Ints) -> list[Tensor]:
        """W, R and the two biases of one direction. oneDNN's layout depends on the batch size."""

        def pack() -> list[Tensor]:
            w, r, *biases = weights()
            settings = (r.shape[1], False, True, False, list(shape))
            return [*private.onednn().pack_lstm(w, r, *settings), *biases]

        return self._by_batch.fetch(shape[1], pack)

    def _fetch(self, key: tuple[int, ...], pack: Callable[[], Tensor]) -> Tensor:
        def packed_once() -> Tensor:
            with unrecorded():
                packed = pack()
                layout = private.onednn().layout_of(packed).numpy().copy()
            layout[_UNSET_BYTES] = 0
            return self._by_layout.setdefault(layout.tobytes(), packed)

        return self._by_shape.fetch(key, packed_once)


def linear(packed: Tensor, bias: Tensor | None, post_op: PostOp, x: Tensor) -> Tensor:
    y: Tensor = private.onednn().linear(x, packed, bias, *post_op)
    return y


def lstm(x: Tensor, weights: list[Tensor], h: Tensor, c: Tensor, backwards: bool) -> list[Tensor]:
    """One direction. Gives every step's hidden state, the last one, and the last cell state."""
    layer = (_LSTM_MODE, h.shape[1], 1, True, False, False, False)
    return list(private.onednn().lstm(x, *weights, h, c, backwards, [], *layer)[:3])


def convolve(
    packed: Tensor, bias: Tensor | None, geometry: Geometry, post_op: PostOp, x: Tensor
) -> Tensor:
    """Takes and gives channels-last images."""
    rest = (geometry.stride, geometry.dilation, geometry.groups, *post_op)
    if geometry.output_padding is None:
        y = private.onednn().convolve(x, packed, bias, geometry.padding, *rest)
    else:
        y = private.onednn().convolve_transposed(
            x, packed, bias, geometry.padding, geometry.output_padding, *rest
        )
    return cast(Tensor, y)


def convolve_add(
    packed: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    x: Tensor,
    other: Tensor,
    in_place: bool,
) -> Tensor:
    """`other` has the shape and the layout of the result, and with `in_place` becomes it."""
    rest = (packed, bias, geometry.padding, geometry.stride, geometry.dilation, geometry.groups)
    post_ops: tuple[Any, ...] = ("add", None, None, [], None)
    if in_place:
        y = private.onednn().convolve_add_(other, x, *rest, *post_ops)
    else:
        y = private.onednn().convolve_add(x, other, *rest, *post_ops)
    return cast(Tensor, y)
