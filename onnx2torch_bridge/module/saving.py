"""The stored form of a graph module, which pickle and deepcopy both use.

Saved files must open in every later release. So the only name of this package that they hold is
`restore`, which must keep its path. All else is plain data or torch's own, and classes may
move. The stored names are those in the tables below, the fields of records and operators, and a
module's attributes. To change one, or its meaning, raise FORMAT_VERSION and have `restore` bring
older data up to date.
"""

import copyreg
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import UnsupportedError
from ..ops import host
from ..ops.base import Op
from ..ops.math.random import Random
from ..ops.registry import built_in
from ..reading.signature import Signature
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType
from .origin import ModelInfo, Origin
from .scope import Scope

FORMAT_VERSION = 1

_CPU = torch.device("cpu")
# What fx derives from the graph, and what Module.compile leaves.
_DERIVED = ("_graph", "_code", "_lineno_map", "_prologue_start", "_compiled_call_impl")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_TORCH_STATE = vars(nn.Module()).keys() - {*_MEMBERS, "_non_persistent_buffers_set"}


@dataclass(frozen=True, slots=True)
class Reference:
    """A node, by position. A flat list pickles at any length, where linked nodes would recurse."""

    position: int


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


def restore(version: int, kind: Any, data: dict[str, Any]) -> Any:
    """`kind` is a stored name, or a user's subclass of a graph module."""
    if version > FORMAT_VERSION:
        raise UnsupportedError(
            f"This module was saved in format {version}, and the newest known is "
            f"{FORMAT_VERSION}. Upgrade onnx2torch_bridge."
        )
    if kind == "operator":
        return _restore_operator(**data)
    return (_RECORDS.get(kind) or _containers().get(kind, kind))(**data)


restore.__module__ = "onnx2torch_bridge.lowering.saving"


def _containers() -> dict[str, type[nn.Module]]:
    from .converted import ConvertedModule, Subgraph  # That module imports this one.

    return {"model": ConvertedModule, "subgraph": Subgraph, "scope": Scope}


def reduce_container(cls: type[nn.Module], state: dict[str, Any]) -> tuple[Any, ...]:
    kind = next((name for name, known in _containers().items() if known is cls), cls)
    return restore, (FORMAT_VERSION, kind, {}), state


def get_state(module: fx.GraphModule) -> dict[str, Any]:
    positions = {node: Reference(index) for index, node in enumerate(module.graph.nodes)}
    nodes = [
        (
            node.op,
            node.name,
            _FUNCTION_NAMES.get(node.target, node.target),
            _plain(node.args, positions.__getitem__),
            _plain(node.kwargs, positions.__getitem__),
            {key: value for key, value in node.meta.items() if key.startswith("onnx")},
        )
        for node in module.graph.nodes
    ]
    return {"nodes": nodes, "attributes": _attributes(module)}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _DERIVED}


def set_state(module: fx.GraphModule, state: dict[str, Any]) -> None:
    graph = fx.Graph()
    made: list[fx.Node] = []
    for kind, name, target, *arguments, meta in state["nodes"]:
        if kind == "call_function" and isinstance(target, str):
            target = _FUNCTIONS[target]
        args, kwargs = _plain(arguments, lambda reference: made[reference.position])
        made.append(graph.create_node(kind, target, args, kwargs, name))
        made[-1].meta.update(meta)
    vars(module).update(state["attributes"])
    module.graph = graph


def _plain(argument: Any, swap: Callable[[Any], Any]) -> Any:
    """In Python's own containers, with nodes swapped for references or the other way round."""
    if isinstance(argument, fx.Node | Reference):
        return swap(argument)
    if isinstance(argument, tuple | list):
        return (tuple if isinstance(argument, tuple) else list)(_plain(a, swap) for a in argument)
    if isinstance(argument, dict):
        return {key: _plain(value, swap) for key, value in argument.items()}
    if isinstance(argument, slice):
        return slice(*_plain((argument.start, argument.stop, argument.step), swap))
    return argument


def _field_values(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _reduce_record(kind: str, record: Any) -> tuple[Any, ...]:
    return restore, (FORMAT_VERSION, kind, _field_values(record))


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
    ours, others = vars(fresh), _attributes(operator)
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
    copyreg.pickle(Scope, lambda scope: reduce_container(Scope, _attributes(scope)))
    for operator in built_in().values():
        copyreg.pickle(operator, _reduce_operator)


_register()
