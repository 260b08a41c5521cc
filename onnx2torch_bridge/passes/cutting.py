"""Cuts a graph at named values, for features and transfer learning."""

import difflib
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ..errors import InputError

TypedNames = Mapping[str, tuple[ir.TypeProtocol | None, ir.Shape | None]]


def named_values(graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    """Values inside subgraphs do not count: they may be made never, or many times."""
    values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    values.update((value.name, value) for node in graph for value in node.outputs if value.name)
    for name in names:
        if name not in values:
            raise unknown_name("value", name, [str(known) for known in values])
    return [values[name] for name in names]


def unknown_name(noun: str, name: str, known: Sequence[str]) -> InputError:
    close = difflib.get_close_matches(name, known)
    return InputError(f"The model has no {noun} {name!r}." + f" Close: {close}." * bool(close))


def cut_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = named_values(graph, names)
    graph.outputs.clear()
    graph.outputs.extend(values)


def cut_inputs(graph: ir.Graph, types: TypedNames) -> None:
    """The named values come first. The old inputs follow, until `drop_unused_inputs`."""
    inputs = []
    for value in named_values(graph, list(types)):
        if not value.is_graph_input():
            kind, shape = types[str(value.name)]
            given = ir.Value(name=value.name, type=kind, shape=shape)
            given.meta["is_cut"] = True
            value.replace_all_uses_with(given, replace_graph_outputs=True)
            value = given
        inputs.append(value)
    inputs += [value for value in graph.inputs if value not in inputs]
    graph.inputs.clear()
    graph.inputs.extend(inputs)


def is_cut(value: ir.Value) -> bool:
    """Whether it is an input only because the model was cut there."""
    return "is_cut" in value.meta


def drop_unused_inputs(graph: ir.Graph, kept: int) -> None:
    for value in list(graph.inputs)[kept:]:
        if not value.uses():
            graph.inputs.remove(value)
