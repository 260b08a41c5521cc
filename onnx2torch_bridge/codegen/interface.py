"""The head of a `forward`: its parameters and, for a model, their checks and its results' names."""

import re
import textwrap
from collections.abc import Iterator, Mapping

from torch import fx, nn

from ..ir_tools.naming import identifier
from ..module import input_checks
from ..module.converted import ConvertedModule
from ..module.origin import INPUT
from ..ops import dtypes
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from .text import (
    INDENT,
    WIDTH,
    Code,
    Import,
    Line,
    call,
    collection,
    is_name,
    prefixed,
    quoted,
)
from .values import GLOBALS, Values
from .variables import PLAIN, free_name, stem

_LONGEST = 40


def input_names(placeholders: list[fx.Node]) -> list[str]:
    """The ONNX names where Python allows them, else those of the converted module."""
    given = [node.meta.get(INPUT, (node.target,))[0] for node in placeholders]
    kept = [
        name if is_name(name) and name not in {*GLOBALS, "_"} and len(name) <= 2 * _LONGEST else ""
        for name in given
    ]
    taken = set(kept)
    for index, node in enumerate(placeholders):
        if not kept[index]:
            # An added underscore keeps this from being another input's name.
            kept[index] = free_name([node.name, f"{node.name}_"], taken.__contains__)
            taken.add(kept[index])
    return kept


def block_names(placeholders: list[fx.Node]) -> list[str]:
    """Without the numbers by which equal blocks differ, or names that exporters make up."""
    names: list[str] = []
    for node in placeholders:
        wish = re.sub(r"_\d+(?=_|$)", "", node.name)
        is_given = re.fullmatch(r"[a-z_]{1,32}", wish)
        wishes = [wish if len(wish) == 1 else stem(wish)] if is_given else [*PLAIN, "value"]
        names.append(free_name(wishes, names.__contains__))
    return names


def _outputs(module: nn.Module, graph: fx.Graph) -> list[tuple[object, str]]:
    """Each result and its name; none if the user changed how many there are."""
    names = module.signature.output_names if isinstance(module, ConvertedModule) else ()
    result = graph.output_node().args[0]
    results = result if isinstance(result, tuple) else (result,)
    return list(zip(results, names, strict=True)) if len(names) == len(results) else []


def result_names(module: nn.Module, graph: fx.Graph) -> dict[fx.Node, str]:
    return {node: stem(name) for node, name in _outputs(module, graph) if isinstance(node, fx.Node)}


def docstring(module: nn.Module, graph: fx.Graph) -> list[Line]:
    names = ", ".join(identifier(name) for _, name in _outputs(module, graph))
    lines = textwrap.wrap(f'"""Returns {names}.', WIDTH - len(INDENT * 2) - 3)
    lines = [*lines, '"""'] if len(lines) > 1 else [f'{lines[0]}"""']
    return [Line(2, line) for line in lines] if re.search("[a-zA-Z]", names) else []


def parameters(values: Values, names: Mapping[fx.Node, str]) -> Iterator[Code]:
    has_default = False
    for node, name in names.items():
        kind = _type_of(node)
        has_default |= isinstance(kind, OptionalType) or bool(node.args)
        default = values.spell(node.args[0]) if node.args else "None"
        if kind is None:
            yield prefixed(f"{name}=", default) if has_default else name
        elif has_default:
            yield f"{name}: {_annotation(values, kind)} | None = None"
        else:
            yield f"{name}: {_annotation(values, kind)}"


def checks(values: Values, names: Mapping[fx.Node, str]) -> Iterator[Line]:
    for node, name in names.items():
        kind = _type_of(node)
        is_optional = isinstance(kind, OptionalType) or bool(node.args)
        if check := _check(values, kind.element if isinstance(kind, OptionalType) else kind):
            if isinstance(kind, TensorType) and kind.element_type in dtypes.STANDARD_FLOATS:
                check.append("self._widened")
            if is_optional:
                yield Line(2, f"if {name} is not None:")
            code = call(str(check[0]), name, quoted(name), *check[1:])
            yield Line(2 + is_optional, prefixed(f"{name} = ", code))


def _type_of(node: fx.Node) -> ValueType | None:
    kind: ValueType | None = node.meta.get(INPUT, (None, None))[1]
    return kind


def _annotation(values: Values, kind: ValueType) -> str:
    if isinstance(kind, OptionalType):
        return _annotation(values, kind.element)
    if isinstance(kind, SequenceType):
        return f"list[{_annotation(values, kind.element)}]"
    if isinstance(kind, MapType):
        return "dict"
    if kind.element_type == dtypes.STRING:
        return f"{values.library('np')}.ndarray"
    values.imports.add(Import("torch", "Tensor"))
    return "Tensor"


def _check(values: Values, kind: ValueType | None) -> list[Code]:
    """A function, and its arguments after the value and its name."""
    if isinstance(kind, SequenceType):
        inner = _check(values, kind.element)
        return [values.reference(input_checks.checked_list), *inner] if inner else []
    if not isinstance(kind, TensorType) or not (kind.element_type or kind.shape is not None):
        return []
    sizes = (
        quoted(size[:_LONGEST]) if isinstance(size, str) else str(size) for size in kind.shape or ()
    )
    shape = "None" if kind.shape is None else collection("()", sizes)
    if kind.element_type == dtypes.STRING:
        return [values.reference(input_checks.checked_strings), shape]
    dtype = dtypes.torch_dtype(kind.element_type) if kind.element_type else None
    return [values.reference(input_checks.checked), values.spell(dtype), shape]
