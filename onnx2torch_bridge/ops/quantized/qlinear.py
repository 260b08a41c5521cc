"""onnxruntime's QLinear family: a float operator between 8-bit inputs and an 8-bit output."""

from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from .. import dtypes
from ..base import MICROSOFT, Fixed, Op, op
from ..nn.pooling import AveragePool
from ..precision import has_float64, widened
from .quantization import centred, dequantize, to_quantized


def _one(scale: Tensor) -> Tensor:
    return widened(scale).reshape(())


def _zero(zero_point: Tensor | None) -> Tensor | None:
    return None if zero_point is None else zero_point.reshape(())


def _real(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return dequantize(x, _one(scale), _zero(zero_point))


def _quantized_like(steps: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return to_quantized(steps, _zero(zero_point), dtypes.ELEMENT_TYPES[like.dtype])


def _offset(zero_point: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(()) if zero_point is None else zero_point.reshape(()).to(like.dtype)


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a * b + c with one rounding to float32, as in onnxruntime's kernels. `a` has 8 bits."""
    if has_float64(a.device):
        return torch.addcmul(c.double(), a.double(), b.double()).float()
    # Each half of b's mantissa gives an exact product.
    upper = (b.view(torch.int32) & -(1 << 12)).view(torch.float32)
    product, product_error = _sum_and_error(a * upper, a * (b - upper))
    total, total_error = _sum_and_error(c, product)
    rest, lost = _sum_and_error(total_error, product_error)
    # Rounded to odd, the rest cannot make a false tie in the last sum.
    is_inexact = lost != 0
    toward_zero = rest.view(torch.int32) - (is_inexact & (lost.signbit() != rest.signbit())).int()
    return total + (toward_zero | is_inexact).view(torch.float32)


def _sum_and_error(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@op(domain=MICROSOFT)
class QLinearAdd(Op):
    def forward(
        self,
        a: Tensor,
        a_scale: Fixed,
        a_zero_point: Fixed | None,
        b: Tensor,
        b_scale: Fixed,
        b_zero_point: Fixed | None,
        c_scale: Fixed,
        c_zero_point: Fixed | None = None,
    ) -> Tensor:
        a_ratio, b_ratio = _one(a_scale) / _one(c_scale), _one(b_scale) / _one(c_scale)
        a_zero, b_zero, c_zero = (
            _offset(each, a_ratio) for each in (a_zero_point, b_zero_point, c_zero_point)
        )
        shift = c_zero - _multiply_add(a_zero, a_ratio, b_ratio * b_zero)
        return _quantized_like(_multiply_add(a, a_ratio, _multiply_add(b, b_ratio, shift)), None, a)


@op(domain=MICROSOFT)
class QLinearMul(Op):
    def forward(
        self,
        a: Tensor,
        a_scale: Fixed,
        a_zero_point: Fixed | None,
        b: Tensor,
        b_scale: Fixed,
        b_zero_point: Fixed | None,
        c_scale: Fixed,
        c_zero_point: Fixed | None = None,
    ) -> Tensor:
        product = centred(a, _zero(a_zero_point)) * centred(b, _zero(b_zero_point))
        ratio = _one(a_scale) * _one(b_scale) / _one(c_scale)
        return _quantized_like(product * ratio + _offset(c_zero_point, ratio), None, a)


class _Unary(Op):
    def compute(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def rounded(self, steps: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
        return _quantized_like(steps, zero_point, like)

    def forward(
        self,
        x: Tensor,
        x_scale: Fixed,
        x_zero_point: Fixed | None,
        y_scale: Fixed,
        y_zero_point: Fixed | None = None,
    ) -> Tensor:
        y = self.compute(_real(x, x_scale, x_zero_point))
        return self.rounded(y / _one(y_scale), y_zero_point, x)


@op(domain=MICROSOFT)
class QLinearSigmoid(_Unary):
    def compute(self, x: Tensor) -> Tensor:
        return x.sigmoid()


@op(domain=MICROSOFT)
class QLinearLeakyRelu(_Unary):
    alpha: float = 0.01

    def compute(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(x, self.alpha)


@op(domain=MICROSOFT)
class QLinearSoftmax(_Unary):
    """`opset` is that of the Softmax it stands for, which before 13 took all axes from `axis`."""

    axis: int = -1
    opset: int

    def compute(self, x: Tensor) -> Tensor:
        if self.opset >= 13:
            return x.softmax(self.axis)
        return x.flatten(self.axis).softmax(-1).reshape(x.shape)


@op(domain=MICROSOFT)
class QLinearReduceMean(_Unary):
    axes: tuple[int, ...]
    keepdims: int

    def compute(self, x: Tensor) -> Tensor:
        return x.mean(self.axes, bool(self.keepdims))


@op(domain=MICROSOFT)
class QLinearAveragePool(_Unary):
    """Unlike in AveragePool, `count_include_pad` counts what `ceil_mode` adds, too."""

    auto_pad: str = "NOTSET"
    ceil_mode: int = 0
    channels_last: int = 0
    count_include_pad: int = 0
    kernel_shape: tuple[int, ...]
    pads: tuple[int, ...] | None = None
    strides: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        self.pool = AveragePool(
            **{name: value for name, value in self.keywords().items() if name != "channels_last"}
        )
        self.unpadded_pool = AveragePool(kernel_shape=self.kernel_shape, strides=self.strides)

    def compute(self, x: Tensor) -> Tensor:
        x = x.movedim(-1, 1) if self.channels_last else x
        if self.count_include_pad:
            y = self.unpadded_pool.forward(self.pool.window.pad(x))
        else:
            y = self.pool.forward(x)
        return y.movedim(1, -1) if self.channels_last else y

    def rounded(self, steps: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
        """Ties are common here, and onnxruntime breaks them after it adds the zero point."""
        return _quantized_like(steps + _offset(zero_point, steps), None, like)


@op(domain=MICROSOFT)
class QLinearGlobalAveragePool(Op):
    channels_last: int = 0

    def forward(
        self, x: Tensor, x_scale: Fixed, x_zero_point: Fixed, y_scale: Fixed, y_zero_point: Fixed
    ) -> Tensor:
        axes = tuple(range(1, x.ndim - 1) if self.channels_last else range(2, x.ndim))
        sums = centred(x, _zero(x_zero_point), torch.int32).sum(axes, keepdim=True)
        ratio = _one(x_scale) / (_one(y_scale) * prod([x.shape[axis] for axis in axes]))
        return _quantized_like(sums * ratio, y_zero_point, x)


@op(domain=MICROSOFT)
class QLinearConcat(Op):
    """Each input comes as three: its values, its scale and its zero point."""

    axis: int

    def forward(self, y_scale: Fixed, y_zero_point: Fixed, *inputs: Fixed) -> Tensor:
        parts = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
        y = torch.cat([_real(*part) for part in parts], self.axis)
        return _quantized_like(y / _one(y_scale), y_zero_point, y_zero_point)


@op(domain=MICROSOFT)
class QLinearWhere(Op):
    def forward(
        self,
        condition: Tensor,
        x: Tensor,
        x_scale: Fixed,
        x_zero_point: Fixed,
        y: Tensor,
        y_scale: Fixed,
        y_zero_point: Fixed,
        z_scale: Fixed,
        z_zero_point: Fixed,
    ) -> Tensor:
        z = torch.where(condition, _real(x, x_scale, x_zero_point), _real(y, y_scale, y_zero_point))
        return _quantized_like(z / _one(z_scale), z_zero_point, x)
