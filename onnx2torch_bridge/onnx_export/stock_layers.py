"""How each stock torch.nn layer writes itself: those that conversion makes, and common edits."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from ..ir_tools.editing import Constant
from ..ir_tools.numbers import constant_of
from ..module.expansion.table import NoOperators, Operators, expansion_of
from ..ops import dtypes
from .emitter import Emitter, NeedsTracing

Writer = Callable[[Emitter, Any, ir.Value], ir.Value]

_WRITERS: dict[type[nn.Module], Writer] = {}


def write_layer(out: Emitter, layer: nn.Module, *args: Any, own_input: bool = False) -> Any:
    if getattr(layer, "inplace", False) and not own_input and type(layer) is not nn.Dropout:
        raise NeedsTracing(f"{out.name!r} works in place, which others that read its input see")
    if expansion := expansion_of(layer):
        try:
            return expansion(_Nodes(out), layer, *args)
        except NoOperators:
            raise NeedsTracing(f"{out.name!r} is {layer!r}") from None
    # A subclass may compute anything.
    writer = _WRITERS.get(type(layer))
    if writer is None:
        raise NeedsTracing(f"{out.name!r} is a {type(layer).__module__}.{type(layer).__name__}")
    return writer(out, layer, *args)


class _Nodes(Operators):
    has_shapes = True

    def __init__(self, out: Emitter) -> None:
        super().__init__(out.origin)
        self._out = out
        self._type = out.origin.inputs[0][0] if out.origin and out.origin.inputs else 0

    def add(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        count = attributes.pop("outputs", None)
        values = [self._value(each, inputs[0]) for each in inputs]
        node = self._out.add_node(op_type, values, attributes, domain=domain, outputs=count or 1)
        folder, slash, _ = (self._out.origin.name if self._out.origin else "").rpartition("/")
        if slash:  # The name holds the scope.
            node.name = f"{folder}/{op_type}"
        return node.outputs[0] if count is None else tuple(node.outputs)

    def _value(self, given: Any, first: Any) -> Any:
        if isinstance(given, tuple) and isinstance(given[0], float):
            return constant_of(given, dtypes.FLOAT)
        if not isinstance(given, float):
            return given
        if self._type:
            return constant_of(given, self._out.tensors.following(self._type))
        return self._out.add("CastLike", constant_of(given, dtypes.FLOAT), first)

    def weight(
        self, *tensors: torch.Tensor | None, made_by: Callable[..., torch.Tensor] | None = None
    ) -> Any:
        first, *_ = constants = [self._out.weight(each) for each in tensors]
        if first is None or made_by is None:
            return first
        made = first.meta.setdefault("made", {})  # A layer that is called again stays one.
        key = (made_by, *constants)
        if key not in made:
            made[key] = first.moved()
            made[key].data = made_by(*(each.detach() for each in tensors if each is not None))
            made[key].shape = ir.Shape(made[key].data.shape)
        return made[key]


def _writes(*classes: type[nn.Module]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        _WRITERS.update(dict.fromkeys(classes, writer))
        return writer

    return register


def _require(condition: object, out: Emitter, layer: nn.Module) -> None:
    if not condition:
        raise NeedsTracing(f"{out.name!r} is {layer!r}")


_WRITERS[nn.Identity] = lambda out, layer, x: x


@_writes(nn.Sequential)
def _sequential(out: Emitter, layers: nn.Sequential, x: ir.Value) -> ir.Value:
    out.origin = None
    for layer in layers:
        x = write_layer(out, layer, x)
    return x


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
