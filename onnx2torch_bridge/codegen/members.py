"""Writes the body of one `__init__`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ..ir_tools.naming import Path
from ..module.casting import STAYS_FLOAT32, mark_float32
from ..module.converted import ConvertedModule
from ..ops import dtypes
from . import constructors, support
from .expressions import is_dict, member
from .statements import is_numbered
from .storing import check_storable, ties
from .survey import Survey
from .templates import blank, length
from .text import (
    INDENT,
    WIDTH,
    Brackets,
    Code,
    call,
    collection,
    is_name,
    named_argument,
    prefixed,
    quoted,
)
from .values import Values

_TYPE_KEYWORDS = re.compile(r"to_|dtype|\w+_dtype|(element|stash)_type|(in|out)put_types")
_CONVOLUTION_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_LONGEST_REPEATED = 50


class Members:
    def __init__(
        self, values: Values, survey: Survey, path: Path, build: Callable[[Path], Code]
    ) -> None:
        """`build` gives the constructor's call for a module that has a class of its own."""
        self._values, self._survey, self._path, self._build = values, survey, path, build
        self._later: list[Code] = []
        """What the constructors of the module in hand could not say."""

    def statements(self) -> Iterator[Code]:
        module = self._survey.module(self._path)
        yield from self._layers(module, self._path)
        yield from self._tensors(module, self._path)
        if isinstance(module, ConvertedModule):
            if module._mixes_precision:
                yield "self._mixes_precision = True"
            if module._cast_to:
                dtype = self._values.spell(dtypes.torch_dtype(module._cast_to))
                yield prefixed("self._cast_to = ", dtype)
        if not self._path:
            yield from self._ties(module)
            yield from self._frozen(module)
            yield from self._kept_wide(module)

    def _at(self, path: Path) -> str:
        return member("self", self._survey.module(self._path), path[len(self._path) :])

    def _setting(self, path: Path, name: str, value: Code, method: str = "") -> Code:
        owner = self._at(path)
        if is_name(name):
            return prefixed(f"{owner}.{name} = ", value)
        if method:
            return call(f"{owner}.{method}", quoted(name), value)
        return call("setattr", owner, quoted(name), value)

    def _layers(self, module: nn.Module, path: Path) -> Iterator[Code]:
        for name, child in self._survey.children(module, path).items():
            outer, self._later = self._later, []
            code = self._constructor(child, (*path, name))
            later, self._later = self._later, outer
            yield from [self._setting(path, name, code, "add_module"), *later]

    def _constructor(self, module: nn.Module | None, path: Path) -> Code:
        if module is None:
            return "None"
        if path in self._survey.graphs:
            return self._build(path)
        if path in self._survey.recipes:
            return self._layer(module, path)
        self._later += self._tensors(module, path)
        if not is_numbered(module) and not is_dict(module):
            statements = list(self._layers(module, path))
            self._later += statements
            return call(self._values.reference(nn.Module))
        children = self._survey.children(module, path)
        items = [self._constructor(child, (*path, name)) for name, child in children.items()]
        if is_dict(module):
            entries = collection("{}", map(self._values.entry, children, items))
            return call(self._values.reference(nn.ModuleDict), entries)
        runs = list(_runs(items))
        if isinstance(module, nn.Sequential):
            return call(self._values.reference(nn.Sequential), *runs)
        function = self._values.reference(nn.ModuleList)
        if len(runs) == 1 < len(items) and isinstance(run := runs[0], Brackets):
            return call(function, replace(run, opening=run.opening[2:], closing=run.closing[:-1]))
        return call(function, collection("[]", runs))

    def _layer(self, layer: nn.Module, path: Path) -> Code:
        function = self._values.reference(type(layer))
        keywords, rebuilt = self._survey.recipes[path]
        bare = constructors.positional(type(layer))
        is_convolution = bare and isinstance(layer, nn.modules.conv._ConvNd)
        defaults = _CONVOLUTION_DEFAULTS if is_convolution else {}
        arguments = []
        for name in dict.fromkeys([*bare, *defaults, *keywords]):
            value = keywords.get(name, defaults.get(name))
            if isinstance(value, nn.Module):
                code = self._constructor(value, (*path, name))
            elif _TYPE_KEYWORDS.fullmatch(name) and function.startswith("ops."):
                code = self._values.element_type(value)
            elif is_name(name) and _is_size(value):
                code = blank(name, value, defaults.get(name, ""))
            else:
                code = self._values.spell(value, name)
            arguments.append(code if name in bare else named_argument(name, code))
        code = call(function, *arguments)
        if rebuilt is layer:
            return code
        fresh = constructors.tensors_of(rebuilt)
        for name, tensor in constructors.tensors_of(layer).items():
            if tensor.dtype != fresh[name].dtype:
                target, dtype = (
                    self._at((*path, *name.split("."))),
                    self._values.spell(tensor.dtype),
                )
                self._later.append(call(self._values.reference(support.retype), target, dtype))
        if frozen := [quoted(name) for name in layer._buffers if name in rebuilt._parameters]:
            return call(self._values.reference(support.with_buffers), code, *frozen)
        return code

    def _tensors(self, module: nn.Module, path: Path) -> Iterator[Code]:
        values = self._values
        for name, parameter in module._parameters.items():
            if parameter is not None:
                flags = [] if parameter.is_floating_point() else ["requires_grad=False"]
                code = call(values.reference(nn.Parameter), self._zeros(parameter), *flags)
                yield self._setting(path, name, code, "register_parameter")
        for name, buffer in module._buffers.items():
            if buffer is not None and not self._survey.is_gone((*path, name)):
                if name in module._non_persistent_buffers_set:
                    data = [_with_blank_key(values.spell(buffer, name)), "persistent=False"]
                else:
                    data = [self._zeros(buffer)]
                yield call(f"{self._at(path)}.register_buffer", quoted(name), *data)
        for name, value in self._survey.constants.get(path, {}).items():
            yield self._setting(path, name, values.spell(value, name))

    def _zeros(self, tensor: Tensor) -> Code:
        sizes = [blank("size", size) for size in tensor.shape] or ["()"]
        return call(f"{self._values.library('torch')}.zeros", *sizes, *self._values.dtype(tensor))

    def _ties(self, model: nn.Module) -> Iterator[Code]:
        state = model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            check_storable(tensor, name)
        owners = {name.rpartition(".")[0]: None for name in state}
        layers = ties({name: model.get_submodule(name) for name in owners})
        weights = {
            n: first for n, first in ties(state).items() if n.rpartition(".")[0] not in layers
        }
        for name, first in (weights | layers).items():
            line = " = ".join(self._at(tuple(each.split("."))) for each in (name, first))
            if is_name(name.rpartition(".")[2]) and len(INDENT * 2 + line) <= WIDTH:
                yield line
            else:
                yield call(self._values.reference(support.tie), "self", quoted(name), quoted(first))

    def _frozen(self, model: nn.Module) -> Iterator[Code]:
        floats = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
        frozen = [tuple(name.split(".")) for name, each in floats.items() if not each.requires_grad]
        for path in [()] if 0 < len(frozen) == len(floats) else frozen:
            yield f"{self._at(path)}.requires_grad_(False)"

    def _kept_wide(self, model: nn.Module) -> Iterator[Code]:
        """The marks on the float32 parts of a 16-bit model."""
        marks = {name: getattr(each, STAYS_FLOAT32, ()) for name, each in model.named_modules()}
        marked = {f"{path}.{name}".lstrip(".") for path, names in marks.items() for name in names}
        tensors = constructors.tensors_of(model).items()
        wide = {n for n, t in tensors if t.dtype == torch.float32 and n.rpartition(".")[0] in marks}
        if marked and marked == wide:
            yield call(self._values.reference(mark_float32), "self")
            return
        for name, names in marks.items():
            if names:
                path = tuple(name.split(".")) if name else ()
                yield self._setting(path, STAYS_FLOAT32, self._values.spell(names))


def _is_size(value: Any) -> bool:
    parts = value if isinstance(value, tuple) and len(value) <= 4 else [value]
    return all(type(part) is int and abs(part) < 2**31 for part in parts)


def _with_blank_key(table: Code) -> Code:
    """Blocks that read different tables from the constants file may still share a class."""
    if isinstance(table, Brackets) and table.opening.startswith("CONSTANTS."):
        return replace(table, items=(blank("table", table.items[0]),))
    return table


def _runs(items: list[Code]) -> Iterator[Code]:
    """Equal neighbours become one starred generator."""
    for item, run in groupby(items):
        count = len(list(run))
        if count == 1 or not isinstance(item, Brackets) or length(item) > _LONGEST_REPEATED:
            yield from [item] * count
        else:
            closing = f"{item.closing} for _ in range({blank('depth', count)}))"
            yield replace(item, opening=f"*({item.opening}", closing=closing, can_break=False)
