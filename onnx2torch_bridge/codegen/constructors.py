"""Finds the arguments that build a layer again, and proves them by building it."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import ExportError, brief
from ..module.blocks import CHAIN_META
from ..module.casting import STAYS_FLOAT32
from ..ops.base import Op
from ..ops.registry import convention
from .vendoring import is_ours

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NO_SETTINGS = frozenset({*vars(nn.Module()), "_compiled_call_impl", CHAIN_META, STAYS_FLOAT32})
_MISSING = object()


class Recipe(NamedTuple):
    keywords: dict[str, Any]
    rebuilt: nn.Module
    """What they build."""


def describe(module: nn.Module, path: tuple[str, ...]) -> str:
    return f"the {type(module).__name__} at {'.'.join(path)!r}" if path else "the model"


def check_no_hooks(module: nn.Module, path: tuple[str, ...]) -> None:
    if any(getattr(module, kind) for kind in _HOOKS) or "forward" in vars(module):
        raise ExportError(
            f"Cannot write {describe(module, path)}: a hook may change what it computes. "
            "Remove its hooks first (for pruning, with torch.nn.utils.prune.remove)."
        )
    if parametrize.is_parametrized(module):
        raise ExportError(
            f"Cannot write {describe(module, path)}: call remove_parametrizations on it first."
        )


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def recipe(layer: nn.Module, path: tuple[str, ...], attributes: Mapping[str, Any]) -> Recipe:
    """`attributes` are those of the layer's ONNX node."""
    cls: Any = type(layer)
    if isinstance(layer, Op) and is_ours(cls.__module__):
        # Its fields say it all, and only floats can have changed, by a cast.
        own = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        has_floats = any(tensor.is_floating_point() for tensor in own)
        return Recipe(layer.keywords(), cls(**layer.keywords()) if has_floats else layer)
    if isinstance(layer, Op):
        candidates = [layer.keywords()]
    else:
        given = {convention(cls).keyword(name): value for name, value in attributes.items()}
        candidates = [*[given] * bool(given), _keywords(layer, given)]
    # Building on the meta device skips the random initialisation.
    where = {"device": "meta"} if _is_stock(cls) and "device" in _parameters(cls) else {}
    for keywords in candidates:
        try:
            with torch.random.fork_rng(devices=[]):
                rebuilt = cls(**keywords, **where)
            difference = _difference(layer, rebuilt)
        except Exception as error:  # The constructor may be the user's.
            difference = brief(error)
        if not difference:
            return Recipe(keywords, rebuilt)
    raise ExportError(
        f"Cannot write {describe(layer, path)}: its constructor does not build it again from its "
        f"attributes ({difference}). Use a class that keeps each argument under the same name."
    )


def _is_stock(cls: type[nn.Module]) -> bool:
    return cls.__module__.startswith("torch.nn.")


def _parameters(cls: type[nn.Module]) -> dict[str, inspect.Parameter]:
    # nn.LSTM and its kin take *args, and pass them on with their mode.
    owner = nn.RNNBase if cls in (nn.LSTM, nn.GRU, nn.RNN) else cls
    found = list(inspect.signature(owner.__init__).parameters.values())
    return {
        each.name: each
        for each in found[1 + (owner is not cls) :]
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def positional(cls: type[nn.Module]) -> list[str]:
    """The arguments that people pass to a stock layer without their names."""
    if not _is_stock(cls):
        return []
    return [name for name, each in _parameters(cls).items() if each.default is each.empty][:3]


def _keywords(layer: nn.Module, attributes: Mapping[str, Any]) -> dict[str, Any]:
    keywords = dict(attributes)
    inner = _inner_settings(layer)
    for name, parameter in _parameters(type(layer)).items():
        value: Any = inner.get(name, getattr(layer, name, _MISSING))
        default = parameter.default
        if name == "bias" and isinstance(default, bool):
            value = getattr(layer, "in_proj_bias", value)
            if value is None and getattr(layer, "weight", _MISSING) is None:
                continue
            value = value if isinstance(value, bool) or value is _MISSING else value is not None
        elif name == "dtype" and _is_stock(type(layer)):
            floats = {t.dtype for t in tensors_of(layer).values() if t.is_floating_point()}
            value = floats.pop() if len(floats) == 1 and torch.float32 not in floats else None
        if value is _MISSING or isinstance(value, Tensor) or name == "device":
            continue
        if isinstance(layer, nn.modules.conv._ConvNd) and isinstance(value, tuple):
            value = value[0] if len(set(value)) == 1 else value
        elif name == "normalized_shape" and _is_stock(type(layer)) and len(value) == 1:
            (value,) = value
        if name in attributes or not _same(value, default):
            keywords[name] = value
    if type(layer) is nn.RNN:
        keywords["nonlinearity"] = layer.nonlinearity
    return keywords


def _inner_settings(layer: nn.Module) -> dict[str, Any]:
    """The arguments that a transformer layer keeps only in its parts."""
    if not isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return {}
    return {
        "d_model": layer.linear1.in_features,
        "nhead": layer.self_attn.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": layer.dropout.p,
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": layer.self_attn.batch_first,
        "bias": layer.linear1.bias is not None,
    }


def _difference(layer: nn.Module, rebuilt: nn.Module) -> str:
    """The first thing that differs, and that loading a state_dict would not put right."""
    ours, theirs = (dict(m.named_modules(remove_duplicate=False)) for m in (layer, rebuilt))
    if [(n, type(m)) for n, m in ours.items()] != [(n, type(m)) for n, m in theirs.items()]:
        return "its layers differ"
    for path, module in ours.items():
        settings, fresh = vars(module), vars(theirs[path])
        # Tools leave marks on stock layers, whose code does not read them.
        for name in fresh if _is_stock(type(module)) else {**fresh, **settings}:
            is_derived = name in _NO_SETTINGS or name.startswith("_flat_weight")
            if not is_derived and not _same(
                settings.get(name, _MISSING), fresh.get(name, _MISSING)
            ):
                return f"{name!r} differs"
    state, tensors, fresh = layer.state_dict(), tensors_of(layer), tensors_of(rebuilt)
    if state.keys() != rebuilt.state_dict().keys() or not state.keys() <= tensors.keys():
        return "its state_dict differs"
    for name, tensor in tensors.items():
        other = fresh.get(name)
        if other is None or other.shape != tensor.shape:
            return f"the shape of {name!r} differs"
        if name not in state and not _same(tensor, other.to(tensor.dtype)):
            return f"{name!r} differs"
    return ""


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.dtype == b.dtype and a.cpu().equal(b.cpu())
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    return bool(a == b) or (a != a and b != b)
