"""How each stock torch.nn layer writes itself: those that conversion makes, and common edits."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..ir_tools.editing import Constant
from ..ir_tools.numbers import constant_of
from ..ops import dtypes
from .emitter import Emitter, NeedsTracing

Writer = Callable[[Emitter, Any, ir.Value], ir.Value]

_WRITERS: dict[type[nn.Module], Writer] = {}


def write_layer(out: Emitter, layer: nn.Module, x: ir.Value) -> ir.Value:
    # A subclass may compute anything.
    writer = _WRITERS.get(type(layer))
    if writer is None:
        raise NeedsTracing(f"{out.name!r} is a {type(layer).__module__}.{type(layer).__name__}")
    return writer(out, layer, x)


def _writes(*classes: type[nn.Module]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        _WRITERS.update(dict.fromkeys(classes, writer))
        return writer

    return register


def _require(condition: object, out: Emitter, layer: nn.Module) -> None:
    if not condition:
        raise NeedsTracing(f"{out.name!r} is {layer!r}")


def _one_node(cls: type[nn.Module], op_type: str, **attributes: str) -> None:
    """`attributes` gives, for each ONNX attribute, the layer's name for it."""
    _WRITERS[cls] = lambda out, layer, x: out.add(
        op_type, x, **{name: getattr(layer, field) for name, field in attributes.items()}
    )


_one_node(nn.ReLU, "Relu")
_one_node(nn.Sigmoid, "Sigmoid")
_one_node(nn.Tanh, "Tanh")
_one_node(nn.GELU, "Gelu", approximate="approximate")
_WRITERS[nn.Identity] = lambda out, layer, x: x
_WRITERS[nn.SiLU] = lambda out, layer, x: out.add("Mul", x, out.add("Sigmoid", x))
_WRITERS[nn.ELU] = lambda out, layer, x: out.add("Elu", x, alpha=float(layer.alpha))
_WRITERS[nn.LeakyReLU] = lambda out, layer, x: out.add(
    "LeakyRelu", x, alpha=float(layer.negative_slope)
)


@_writes(nn.Sequential)
def _sequential(out: Emitter, layers: nn.Sequential, x: ir.Value) -> ir.Value:
    out.origin = None
    for layer in layers:
        x = write_layer(out, layer, x)
    return x


@_writes(nn.Softmax, nn.LogSoftmax)
def _softmax(out: Emitter, layer: nn.Softmax, x: ir.Value) -> ir.Value:
    _require(layer.dim is not None, out, layer)
    return out.add(type(layer).__name__, x, axis=layer.dim)


@_writes(nn.Flatten)
def _flatten(out: Emitter, layer: nn.Flatten, x: ir.Value) -> ir.Value:
    _require((layer.start_dim, layer.end_dim) == (1, -1), out, layer)
    return out.add("Flatten", x, axis=1)


@_writes(nn.Dropout)
def _dropout(out: Emitter, layer: nn.Dropout, x: ir.Value) -> ir.Value:
    return out.add("Dropout", x, constant_of(layer.p, dtypes.FLOAT))


@_writes(nn.Linear)
def _linear(out: Emitter, layer: nn.Linear, x: ir.Value) -> ir.Value:
    weight, bias = out.weight(layer.weight), out.weight(layer.bias)
    if out.origin and out.origin.op_type == "Gemm":
        return out.add("Gemm", x, weight, bias, transB=1)
    # The Transpose is folded later, unless the weight is tied to another use.
    product = out.add("MatMul", x, out.add("Transpose", weight, perm=(1, 0)))
    return product if bias is None else out.add("Add", product, bias)


@_writes(nn.Embedding)
def _embedding(out: Emitter, layer: nn.Embedding, x: ir.Value) -> ir.Value:
    _require(layer.max_norm is None, out, layer)
    wrap = x.meta.get("wraps")
    if wrap is not None and wrap[1] == len(layer.weight):
        x = wrap[0]  # Gather counts from the end by itself.
    return out.add("Gather", out.weight(layer.weight), x)


@_writes(
    nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
)
def _convolution(out: Emitter, layer: nn.Conv2d, x: ir.Value) -> ir.Value:
    _require(layer.padding_mode == "zeros", out, layer)
    sides = layer._reversed_padding_repeated_twice
    is_named = isinstance(layer.padding, str)
    begins: list[Any] = list(sides[-2::-2] if is_named else layer.padding)
    ends: list[Any] = list(sides[::-2] if is_named else layer.padding)
    extras: list[Any] = list(layer.output_padding)
    for axis, stride in enumerate(layer.stride):
        # onnxruntime wants output_padding below the stride. Cropping less does the same.
        if extras[axis] >= stride:
            uncropped = min(extras[axis], ends[axis])
            extras[axis] -= uncropped
            ends[axis] -= uncropped
    attributes: dict[str, Any] = {
        "kernel_shape": layer.kernel_size,
        "strides": layer.stride,
        "dilations": layer.dilation,
        "group": layer.groups,
        "pads": begins + ends,
        "output_padding": extras if any(extras) else None,
    }
    op_type = "ConvTranspose" if layer.transposed else "Conv"
    return out.add(op_type, x, out.weight(layer.weight), out.weight(layer.bias), **attributes)


def _affine(
    out: Emitter, layer: Any, shape: Any, like: torch.Tensor | None = None
) -> list[Constant | None]:
    """A norm's weight and bias, where ONNX needs both."""
    weight, bias = layer.weight, getattr(layer, "bias", None)
    like = like if weight is None else weight
    _require(like is not None, out, layer)
    assert like is not None
    return [
        Constant(like.new_ones(shape)) if weight is None else out.weight(weight),
        Constant(like.new_zeros(shape)) if bias is None else out.weight(bias),
    ]


@_writes(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
def _batch_norm(out: Emitter, layer: nn.BatchNorm2d, x: ir.Value) -> ir.Value:
    _require(layer.running_mean is not None, out, layer)
    assert layer.running_mean is not None
    # In a module cast to half, a layer whose statistics do not fit keeps its type.
    own, cast_to = dtypes.ELEMENT_TYPES[layer.running_mean.dtype], out.tensors.cast_to
    is_wider = cast_to not in (0, own)
    y = out.add(
        "BatchNormalization",
        out.add("Cast", x, to=own) if is_wider else x,
        *_affine(out, layer, layer.num_features, layer.running_mean),
        out.weight(layer.running_mean),
        out.weight(layer.running_var),
        epsilon=float(layer.eps),
        momentum=None if layer.momentum is None else 1.0 - layer.momentum,
    )
    return out.add("Cast", y, to=cast_to) if is_wider else y


@_writes(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
def _instance_norm(out: Emitter, layer: nn.InstanceNorm2d, x: ir.Value) -> ir.Value:
    _require(not layer.track_running_stats, out, layer)
    weights = _affine(out, layer, layer.num_features)
    return out.add("InstanceNormalization", x, *weights, epsilon=float(layer.eps))


@_writes(nn.GroupNorm)
def _group_norm(out: Emitter, layer: nn.GroupNorm, x: ir.Value) -> ir.Value:
    weights = _affine(out, layer, layer.num_channels)
    epsilon = float(layer.eps)
    return out.add("GroupNormalization", x, *weights, num_groups=layer.num_groups, epsilon=epsilon)


@_writes(nn.LayerNorm)
def _layer_norm(out: Emitter, layer: nn.LayerNorm, x: ir.Value) -> ir.Value:
    _require(layer.weight is not None, out, layer)
    weights = out.weight(layer.weight), out.weight(layer.bias)
    axis = -len(layer.normalized_shape)
    return out.add("LayerNormalization", x, *weights, axis=axis, epsilon=float(layer.eps))


@_writes(nn.RMSNorm)
def _rms_norm(out: Emitter, layer: nn.RMSNorm, x: ir.Value) -> ir.Value:
    _require(layer.weight is not None and layer.eps is not None, out, layer)
    # onnxruntime's own operator goes back as it came.
    own = "SimplifiedLayerNormalization"
    op_type = own if out.origin and out.origin.op_type.endswith(own) else "RMSNormalization"
    axis = -len(layer.normalized_shape)
    return out.add(op_type, x, out.weight(layer.weight), axis=axis, epsilon=float(layer.eps or 0))
