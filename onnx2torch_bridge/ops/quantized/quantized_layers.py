"""Matrix products and convolutions of quantised tensors.

Sums are exact. They are then scaled in float32, in the order that onnxruntime scales them.
"""

from torch import Tensor

from .. import dtypes
from ..base import MICROSOFT, Fixed, Op, op
from ..nn.convolution import Grouped
from ..precision import widened
from .integer_products import by_column, by_row, convolve, matmul
from .quantization import quantize_dynamically, spread, to_quantized


def scaled_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
) -> Tensor:
    """The product of what the two sides stand for, in float32 or wider."""
    scale = by_row(widened(a_scale)) * by_column(widened(b_scale))
    return matmul(a, a_zero_point, b, b_zero_point).to(scale.dtype) * scale


def _requantize(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero_point: Tensor) -> Tensor:
    ratio = scale / by_row(widened(y_scale))
    kind = dtypes.ELEMENT_TYPES[y_zero_point.dtype]
    return to_quantized(sums.to(ratio.dtype) * ratio, by_row(y_zero_point), kind)


@op
class MatMulInteger(Op):
    fresh = True

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        a_zero_point: Fixed | None = None,
        b_zero_point: Fixed | None = None,
    ) -> Tensor:
        return matmul(a, a_zero_point, b, b_zero_point)


@op
class QLinearMatMul(Op):
    fresh = True

    def forward(
        self,
        a: Tensor,
        a_scale: Fixed,
        a_zero_point: Fixed,
        b: Tensor,
        b_scale: Fixed,
        b_zero_point: Fixed,
        y_scale: Fixed,
        y_zero_point: Fixed,
    ) -> Tensor:
        scale = by_row(widened(a_scale)) * by_column(widened(b_scale))
        return _requantize(matmul(a, a_zero_point, b, b_zero_point), scale, y_scale, y_zero_point)


@op(domain=MICROSOFT)
class MatMulIntegerToFloat(Op):
    fresh = True

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        a_scale: Fixed,
        b_scale: Fixed,
        a_zero_point: Fixed | None = None,
        b_zero_point: Fixed | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        y = scaled_matmul(a, a_scale, a_zero_point, b, b_scale, b_zero_point)
        return (y if bias is None else y + bias).to(b_scale.dtype)


@op(domain=MICROSOFT)
class DynamicQuantizeMatMul(Op):
    fresh = True

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        b_scale: Fixed,
        b_zero_point: Fixed | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        y = scaled_matmul(*quantize_dynamically(a), b, b_scale, b_zero_point)
        return (y if bias is None else y + bias).to(a.dtype)


@op(domain=MICROSOFT)
class QGemm(Op):
    """The result is a float where there is no `y_scale`."""

    alpha: float = 1.0
    transA: int = 0
    transB: int = 0

    fresh = True

    def forward(
        self,
        a: Tensor,
        a_scale: Fixed,
        a_zero_point: Fixed,
        b: Tensor,
        b_scale: Fixed,
        b_zero_point: Fixed,
        c: Tensor | None = None,
        y_scale: Fixed | None = None,
        y_zero_point: Fixed | None = None,
    ) -> Tensor:
        a, b = a.t() if self.transA else a, b.t() if self.transB else b
        sums = matmul(a, a_zero_point, b, b_zero_point)
        sums = sums if c is None else sums + c
        scale = self.alpha * widened(a_scale).reshape(()) * widened(b_scale)
        if y_scale is None and y_zero_point is None:
            return (sums.to(scale.dtype) * scale).to(a_scale.dtype)
        if y_scale is None or y_zero_point is None:
            raise ValueError("y_scale and y_zero_point must be given together")
        return _requantize(sums, scale, y_scale, y_zero_point)


@op
class ConvInteger(Grouped):
    fresh = True

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        x_zero_point: Fixed | None = None,
        w_zero_point: Fixed | None = None,
    ) -> Tensor:
        return convolve(x, x_zero_point, w, w_zero_point, self.window_of(w), self.group)


@op
class QLinearConv(Grouped):
    fresh = True

    def forward(
        self,
        x: Tensor,
        x_scale: Fixed,
        x_zero_point: Fixed,
        w: Tensor,
        w_scale: Fixed,
        w_zero_point: Fixed,
        y_scale: Fixed,
        y_zero_point: Fixed,
        b: Tensor | None = None,
    ) -> Tensor:
        x = self.channels_first(x)
        sums = convolve(x, x_zero_point, w, w_zero_point, self.window_of(w), self.group)
        sums = sums if b is None else sums + spread(b, sums, 1)
        scale = widened(x_scale).reshape(()) * spread(widened(w_scale), sums, 1)
        y = _requantize(sums, scale, y_scale.reshape(()), y_zero_point.reshape(()))
        return self.in_input_layout(y)

    def channels_first(self, x: Tensor) -> Tensor:
        return x

    def in_input_layout(self, y: Tensor) -> Tensor:
        return y


@op(domain=MICROSOFT, name="QLinearConv")
class MicrosoftQLinearConv(QLinearConv):
    channels_last: int = 0

    def channels_first(self, x: Tensor) -> Tensor:
        return x.movedim(-1, 1) if self.channels_last else x

    def in_input_layout(self, y: Tensor) -> Tensor:
        return y.movedim(1, -1) if self.channels_last else y
