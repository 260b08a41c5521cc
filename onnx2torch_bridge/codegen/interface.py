"""The model's own `forward`: its parameters, the checks on them, and the names of its results."""

import re
import textwrap
from collections.abc import Iterator

from torch import fx

from ..ir_tools.naming import identifier
from ..module.converted import ConvertedModule
from ..module.origin import INPUT
from ..ops import dtypes
from ..reading.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from . import support
from .steps import Function
from .text import (
    INDENT,
    WIDTH,
    Code,
    Import,
    call,
    collection,
    is_name,
    prefixed,
    quoted,
    statement,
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


def subgraph_names(placeholders: list[fx.Node]) -> list[str]:
    """The file's names, unless an exporter made them up."""
    names: list[str] = []
    for node in placeholders:
        is_given = re.fullmatch(r"[a-z_]{1,16}(_\d+)?", node.name)
        wish = node.name if len(node.name) == 1 and is_given else stem(node.name)
        names.append(free_name([wish] if is_given else [*PLAIN, "value"], names.__contains__))
    return names


def _output_names(module: fx.GraphModule, function: Function) -> tuple[str, ...]:
    """None if the user changed how many there are."""
    names = module.signature.output_names if isinstance(module, ConvertedModule) else ()
    count = len(function.result) if isinstance(function.result, tuple) else 1
    return names if len(names) == count else ()


def result_names(module: fx.GraphModule, function: Function) -> dict[fx.Node, str]:
    results = function.result if isinstance(function.result, tuple) else ()
    pairs = zip(results, _output_names(module, function), strict=False)
    return {node: stem(name) for node, name in pairs if isinstance(node, fx.Node)}


def docstring(module: fx.GraphModule, function: Function) -> list[str]:
    names = ", ".join(map(identifier, _output_names(module, function)))
    lines = textwrap.wrap(f'"""Returns {names}.', WIDTH - len(INDENT * 2) - 3)
    lines = [*lines, '"""'] if len(lines) > 1 else [f'{lines[0]}"""']
    return [INDENT * 2 + line for line in lines] if names else []


def parameters(values: Values, function: Function) -> Iterator[Code]:
    has_default = False
    for node, name in zip(function.parameters, function.names, strict=True):
        kind = _type_of(node)
        has_default |= isinstance(kind, OptionalType) or bool(node.args)
        default = values.spell(node.args[0]) if node.args else "None"
        if kind is None:
            yield prefixed(f"{name}=", default) if has_default else name
        elif has_default:
            yield f"{name}: {_annotation(values, kind)} | None = None"
        else:
            yield f"{name}: {_annotation(values, kind)}"


def checks(values: Values, function: Function) -> Iterator[str]:
    for node, name in zip(function.parameters, function.names, strict=True):
        kind = _type_of(node)
        is_optional = isinstance(kind, OptionalType)
        check = _check(values, kind.element if isinstance(kind, OptionalType) else kind)
        if check:
            if is_optional:
                yield from statement(f"if {name} is not None:", 2)
            code = call(str(check[0]), name, quoted(name), *check[1:])
            yield from statement(prefixed(f"{name} = ", code), 2 + is_optional)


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
        return [values.reference(support.checked_list), *inner] if inner else []
    if not isinstance(kind, TensorType) or not (kind.element_type or kind.shape is not None):
        return []
    sizes = (
        quoted(size[:_LONGEST]) if isinstance(size, str) else str(size) for size in kind.shape or ()
    )
    shape = [] if kind.shape is None else [collection("()", sizes)]
    if kind.element_type == dtypes.STRING:
        return [values.reference(support.checked_strings), *shape]
    if not kind.element_type:
        return [values.reference(support.checked_shape), *shape]
    dtype = values.spell(dtypes.torch_dtype(kind.element_type))
    return [values.reference(support.checked), dtype, *shape]
