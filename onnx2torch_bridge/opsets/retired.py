"""The experimental operators that ONNX dropped in 2019, as the standard's arithmetic.

Old zoo models, and those converted from Core ML, still have them. onnxruntime runs them only
below opset 10, so an export could not keep them. Each function's keywords are its attributes.
"""

import inspect
import sys
from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch

from ..ir_tools.editing import Constant, Rewrite, element_type
from ..ops import dtypes
from .upgrade import RETIRED_BEFORE, adapter

Translation = Callable[..., ir.Value]

_TO_THE_END = 2**63 - 1


def _retired(*op_types: str, before: int = sys.maxsize) -> Callable[[Translation], Translation]:
    def register(translate: Translation) -> Translation:
        def step(node: ir.Node) -> None:
            rewrite = Rewrite(node)
            attributes = {name: given.value for name, given in node.attributes.items()}
            if len(node.outputs) != 1 or not node.inputs or node.inputs[0] is None:
                raise ValueError("it must have an input and one output")
            # Binding gives a message that names the attribute, and not the function.
            call = inspect.signature(translate).bind(rewrite, *node.inputs, **attributes)
            rewrite.replace(translate(*call.args, **call.kwargs))

        adapter(*op_types, before=before)(step)
        RETIRED_BEFORE.update(dict.fromkeys(op_types, before))
        return translate

    return register


def _like(rewrite: Rewrite, numbers: object) -> ir.Value:
    """A constant of the type of the node's input."""
    x, data = rewrite.node.inputs[0], torch.tensor(numbers, dtype=torch.float32)
    if element_type(x) in dtypes.STANDARD_FLOATS:
        return Constant(data.to(dtypes.torch_dtype(element_type(x))))
    return rewrite.add("CastLike", Constant(data), x)


@_retired("Scale")
def _scale(rewrite: Rewrite, x: ir.Value, /, *, scale: float = 1.0) -> ir.Value:
    return rewrite.add("Mul", x, _like(rewrite, float(scale)))


@_retired("Affine")
def _affine(rewrite: Rewrite, x: ir.Value, /, *, alpha: float = 1.0, beta: float = 0.0) -> ir.Value:
    return rewrite.add("Add", _scale(rewrite, x, scale=alpha), _like(rewrite, float(beta)))


@_retired("ImageScaler")
def _image_scaler(
    rewrite: Rewrite, x: ir.Value, /, *, scale: float = 1.0, bias: Sequence[float] = ()
) -> ir.Value:
    y = _scale(rewrite, x, scale=scale)
    return rewrite.add("Add", y, _like(rewrite, [[[each]] for each in bias])) if bias else y


@_retired("ScaledTanh")
def _scaled_tanh(rewrite: Rewrite, x: ir.Value, /, *, alpha: float, beta: float) -> ir.Value:
    return _scale(rewrite, rewrite.add("Tanh", _scale(rewrite, x, scale=beta)), scale=alpha)


@_retired("ParametricSoftplus")
def _softplus(rewrite: Rewrite, x: ir.Value, /, *, alpha: float, beta: float) -> ir.Value:
    return _scale(rewrite, rewrite.add("Softplus", _scale(rewrite, x, scale=beta)), scale=alpha)


@_retired("MeanVarianceNormalization", before=9)
def _mean_variance_normalization(
    rewrite: Rewrite,
    x: ir.Value,
    /,
    *,
    across_channels: int = 0,
    normalize_variance: int = 1,
    axes: Sequence[int] = (0, 2, 3),  # Some exporters write the later form at an early opset.
) -> ir.Value:
    axes = (0, 1, 2, 3) if across_channels else axes
    if normalize_variance:
        return rewrite.add("MeanVarianceNormalization", x, axes=axes)
    return rewrite.add("Sub", x, rewrite.add("ReduceMean", x, axes))


@_retired("Crop")
def _crop(
    rewrite: Rewrite, x: ir.Value, /, *, border: Sequence[int], scale: Sequence[int] = ()
) -> ir.Value:
    """`scale` is the height and width to keep, in place of the right and bottom borders."""
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise ValueError("border must be four sizes, and scale two")
    left, top, right, bottom = border
    if scale:
        ends = [top + scale[0], left + scale[1]]
    else:
        ends = [-bottom or _TO_THE_END, -right or _TO_THE_END]
    return rewrite.add("Slice", x, [top, left], ends, [2, 3])


@_retired("DynamicSlice")
def _dynamic_slice(
    rewrite: Rewrite, x: ir.Value, starts: ir.Value, ends: ir.Value, axes: ir.Value | None = None, /
) -> ir.Value:
    return rewrite.add("Slice", x, starts, ends, axes)


@_retired("MemcpyFromHost", "MemcpyToHost")
def _copy(rewrite: Rewrite, x: ir.Value, /) -> ir.Value:
    return rewrite.add("Identity", x)
