"""The stored form of a graph module, which pickle and deepcopy both use.

Saved files must open in every later release. So the only name of this package that they hold is
`restore`, which must keep its path. All else is plain data or torch's own, and classes may
move. The stored names are those in the tables below, the fields of records and operators, and a
module's attributes. To change one, or its meaning, raise FORMAT_VERSION and bring older data up to
date, as `format_1.py` does.
"""

import copyreg
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from ..errors import UnsupportedError
from ..ops import host
from ..ops.base import Op
from ..ops.math.random import Random
from ..ops.quantized.packed_linear import PackedLinear
from ..ops.registry import built_in
from ..reading.signature import Signature
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType
from .origin import ModelInfo, Origin
from .steps import Reference, Step

FORMAT_VERSION = 2
SAVED_IN = "_saved_in"
"""The attribute that tells a graph module, while it is being filled, its format version."""

_CPU = torch.device("cpu")
# What fx derives from the graph, and what Module.compile leaves.
_DERIVED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_TORCH_STATE = vars(nn.Module()).keys() - {*_MEMBERS, "_non_persistent_buffers_set"}


_RECORDS: dict[str, Any] = {
    "reference": Reference,
    "origin": Origin,
    "model info": ModelInfo,
    "signature": Signature,
    "tensor type": TensorType,
    "sequence type": SequenceType,
    "optional type": OptionalType,
    "map type": MapType,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "float32": host.float32,
    "negated": host.negated,
    "select": host.select,
    "truncating_div": host.truncating_div,
    "truncating_mod": host.truncating_mod,
    "whole_div": host.whole_div,
}
_FUNCTION_NAMES = {function: name for name, function in _FUNCTIONS.items()}


_CONTAINERS: dict[str, Callable[..., nn.Module]] = {}
Maker = TypeVar("Maker", bound=Callable[..., nn.Module])


def stored_as(kind: str) -> Callable[[Maker], Maker]:
    """Registers what makes an empty container of this kind, for pickle to fill."""

    def register(make: Maker) -> Maker:
        _CONTAINERS[kind] = make
        return make

    return register


def restore(version: int, kind: Any, data: dict[str, Any]) -> Any:
    """`kind` is a stored name, or a user's subclass of a graph module."""
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"This module was saved in format {version}, and the newest known is "
            f"{FORMAT_VERSION}. Upgrade onnx2torch_bridge."
        )
    if kind == "operator":
        return _restore_operator(**data)
    made = (_RECORDS.get(kind) or _CONTAINERS.get(kind, kind))(**data)
    if isinstance(made, fx.GraphModule):
        vars(made)[SAVED_IN] = version
    return made


restore.__module__ = "onnx2torch_bridge.lowering.saving"


def reduced(kind: Any, data: dict[str, Any], state: dict[str, Any]) -> tuple[Any, ...]:
    """What `__reduce__` gives for a container. `kind` is its stored name, or its class."""
    kind = next((name for name, known in _CONTAINERS.items() if known is kind), kind)
    return restore, (FORMAT_VERSION, kind, data), state


def attributes(module: nn.Module, without: Collection[str] = ()) -> dict[str, Any]:
    return {k: v for k, v in vars(module).items() if k not in _DERIVED and k not in without}


def stored_steps(steps: Iterable[Step]) -> list[tuple[Any, ...]]:
    return [(op, name, _FUNCTION_NAMES.get(to, to), *rest) for op, name, to, *rest in steps]


def restored_steps(stored: Iterable[tuple[Any, ...]]) -> list[Step]:
    steps = (Step(*each) for each in stored)
    return [
        step._replace(target=_FUNCTIONS[step.target])
        if step.op == "call_function" and isinstance(step.target, str)
        else step
        for step in steps
    ]


def _field_values(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _reduce_record(kind: str, record: Any) -> tuple[Any, ...]:
    return restore, (FORMAT_VERSION, kind, _field_values(record))


@stored_as("packed linear")
def _empty_packed_linear() -> PackedLinear:
    return PackedLinear.__new__(PackedLinear)


def _reduce_packed_linear(layer: PackedLinear) -> tuple[Any, ...]:
    return reduced("packed linear", {}, attributes(layer))


def _reduce_operator(operator: Op) -> tuple[Any, ...]:
    """Leaves out whatever the constructor works out from the keywords."""
    keywords = _field_values(operator)
    fresh = _build(operator.onnx_op, keywords)
    data: dict[str, Any] = {"key": operator.onnx_op, "keywords": keywords}
    for path, part in _parts(fresh, keywords):
        for name, made in part.named_buffers(recurse=False):
            held = operator.get_submodule(path).get_buffer(name)
            # A tensor, so that torch.load's map_location moves it.
            data.setdefault("place", torch.empty(0, device=held.device))
            if held.dtype != made.dtype:
                data["cast_to"] = held.dtype
    if isinstance(operator, Random) and operator.generators is not None:
        data["generators"] = operator.generators.states()
    ours, others = vars(fresh), attributes(operator)
    for group in _MEMBERS:
        for name in others[group].keys() - ours[group].keys():
            is_persistent = name not in operator._non_persistent_buffers_set
            data.setdefault("added", []).append((name, others[group][name], is_persistent))
    state = {
        name: value
        for name, value in others.items()
        if name not in ours or (name in _TORCH_STATE and value != ours[name])
    }
    return restore, (FORMAT_VERSION, "operator", data), state or None


def _restore_operator(
    key: tuple[str, str],
    keywords: dict[str, Any],
    place: Tensor | None = None,
    cast_to: torch.dtype | None = None,
    generators: dict[str, bytes] | None = None,
    added: tuple[tuple[str, Any, bool], ...] = (),
) -> Op:
    on_cpu = {name: given.cpu() for name, given in keywords.items() if isinstance(given, Tensor)}
    operator = _build(key, keywords | on_cpu)
    if place is not None:
        for _, part in _parts(operator, keywords):
            for name, buffer in part.named_buffers(recurse=False):
                dtype = cast_to if buffer.is_floating_point() else None
                setattr(part, name, buffer.to(place.device, dtype))
    if isinstance(operator, Random) and operator.generators is not None:
        operator.generators.resume(generators or {})
    for name, member, is_persistent in added:
        if isinstance(member, Tensor) and not isinstance(member, nn.Parameter):
            operator.register_buffer(name, member, is_persistent)
        else:
            setattr(operator, name, member)
    return operator


def _build(key: tuple[str, str], keywords: dict[str, Any]) -> Op:
    cls: Any = built_in().get(key)
    if cls is None:
        raise UnsupportedError(f"This module holds the operator {key}. Upgrade onnx2torch_bridge.")
    with nullcontext() if torch.get_default_device() == _CPU else _CPU:
        operator: Op = cls(**keywords)
    return operator


def _parts(module: nn.Module, keywords: dict[str, Any]) -> Iterator[tuple[str, nn.Module]]:
    """An operator and the modules that it made for itself. Subgraphs are stored on their own."""
    subgraphs = {each for each in keywords.values() if isinstance(each, nn.Module)}
    yield from module.named_modules(subgraphs)


def _register() -> None:
    for kind, record in _RECORDS.items():
        copyreg.pickle(record, partial(_reduce_record, kind))
    for operator in built_in().values():
        copyreg.pickle(operator, _reduce_operator)
    copyreg.pickle(PackedLinear, _reduce_packed_linear)


_register()
