"""Writes a class for the model, and for each of its scopes and subgraphs. Equal ones are one."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from torch import Tensor, fx, nn
from torch.fx.graph import CodeGen

from ..errors import ExportError
from ..ir_tools.naming import Path
from ..ir_tools.wrappers import attribute_value
from ..module.blocks import Container as Numbered
from ..module.converted import ConvertedModule
from ..module.origin import ORIGIN
from . import constructors, interface, support
from .expressions import is_indexed, member
from .forward import Forward
from .steps import Function, Plan, is_list, is_scope, path_of
from .storing import check_storable, ties
from .text import (
    INDENT,
    WIDTH,
    Brackets,
    Code,
    call,
    collection,
    flat,
    is_name,
    named_argument,
    prefixed,
    quoted,
    statement,
)
from .values import GLOBALS, Values
from .variables import unnumbered

_TYPE_KEYWORDS = re.compile(r"to_|dtype|\w+_dtype|(element|stash)_type|(in|out)put_types")
_TAKEN = {*GLOBALS, "None", "True", "False", "Exception"}


class Classes:
    def __init__(self, values: Values, model: fx.GraphModule) -> None:
        self._values, self._model = values, model
        self.texts: list[list[str]] = []
        """The lines of each class, after those of the classes that it uses."""
        self._names: dict[tuple[Any, ...], str] = {}
        self._taken = set(_TAKEN)
        self._functions: dict[Path, tuple[fx.GraphModule, Function]] = {}
        self._attributes: dict[Path, dict[str, Any]] = {}
        """The ONNX attributes of users' operators."""
        self._constants: dict[Path, dict[str, Any]] = {}
        """What graphs read from each module, other than its parameters, buffers and layers."""
        self._casts: list[Code] = []
        self._class(model, ())

    def _constructor(self, module: nn.Module, path: Path) -> Code:
        constructors.check_no_hooks(module, path)
        is_plain_list = is_scope(module) and is_list(module) and path not in self._constants
        if is_plain_list or type(module) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            return self._container(module, path)
        if is_scope(module) or isinstance(module, fx.GraphModule):
            return call(self._class(module, path))
        return self._layer(module, path)

    def _container(self, module: nn.Module, path: Path) -> Code:
        cls = nn.ModuleList if is_scope(module) else type(module)
        names = sorted(module._modules, key=int) if is_scope(module) else list(module._modules)
        items = [self._child(module, path, name) for name in names]
        function = self._values.reference(cls)
        if cls is nn.ModuleDict or names != list(map(str, range(len(names)))):
            entries = collection("{}", map(self._values.entry, names, items))
            if cls is nn.Sequential:
                return call(function, call(self._values.reference(OrderedDict), entries))
            return call(self._values.reference(nn.ModuleDict), entries)
        if cls is nn.Sequential:
            return call(function, *items)
        if len(items) > 1 and len(set(items)) == 1 and len(flat(items[0])) < 30:
            return f"{function}({flat(items[0])} for _ in range({len(items)}))"
        return call(function, collection("[]", items))

    def _child(self, owner: nn.Module, path: Path, name: str) -> Code:
        child = owner._modules[name]
        return "None" if child is None else self._constructor(child, (*path, name))

    def _layer(self, layer: nn.Module, path: Path) -> Code:
        for name, inner in layer.named_modules():
            constructors.check_no_hooks(inner, (*path, name) if name else path)
        function = self._values.reference(type(layer))
        keywords, rebuilt = constructors.recipe(layer, path, self._attributes.get(path, {}))
        self._note_casts(layer, rebuilt, path)
        bare = constructors.positional(type(layer))
        arguments = []
        for name, value in keywords.items():
            if isinstance(value, nn.Module):
                code = self._constructor(value, (*path, name))
            elif _TYPE_KEYWORDS.fullmatch(name) and function.startswith("ops."):
                code = self._values.element_type(value)
            else:
                code = self._values.spell(value, name)
            arguments.append(code if name in bare else named_argument(name, code))
        return call(function, *arguments)

    def _note_casts(self, layer: nn.Module, rebuilt: nn.Module, path: Path) -> None:
        """Tensors whose type is not the one that the constructor gives them."""
        if rebuilt is layer:
            return
        fresh = constructors.tensors_of(rebuilt)
        for name, tensor in constructors.tensors_of(layer).items():
            if tensor.dtype != fresh[name].dtype:
                target = member("self", self._model, (*path, *name.split(".")))
                dtype = self._values.spell(tensor.dtype)
                self._casts.append(call(self._values.reference(support.retype), target, dtype))

    def _class(self, module: nn.Module, path: Path) -> str:
        # A converted model that the user put inside this one keeps its own names and checks.
        is_model = not path or isinstance(module, ConvertedModule)
        if isinstance(module, fx.GraphModule):
            self._plan(module, path, is_model)
        forward = None
        if path in self._functions:
            root, function = self._functions[path]
            results = interface.result_names(root, function) if is_model else {}
            forward = Forward(self._values, root, function, results)
            base = path[: len(path) - len(function.scope)]
            self._functions.update({(*base, *f.scope): (root, f) for f in forward.callees})
        members = list(self._members(module, path))
        if not path:
            members += self._adjustments()
        key = (*members, forward.fingerprint() if forward and not is_model else None)
        if not is_model and key in self._names:
            return self._names[key]
        name = self._class_name(path)
        if not is_model:
            self._names[key] = name
        lines = [f"class {name}({', '.join(self._bases(module, path))}):"]
        lines += [f"{INDENT}def __init__(self) -> None:", f"{INDENT * 2}super().__init__()"]
        lines += (line for code in members for line in statement(code, 2))
        if forward:
            lines += ["", *self._forward(forward, path, is_model)]
        self.texts.append(lines)
        return name

    def _plan(self, module: fx.GraphModule, path: Path, is_model: bool) -> None:
        main = Plan(module).main
        is_variadic = any(str(node.target).startswith("*") for node in main.parameters)
        if is_variadic or type(module.graph._codegen) is not CodeGen:
            name = constructors.describe(module, path)
            raise ExportError(f"Cannot write {name}: it packs or unpacks its arguments.")
        naming = interface.input_names if is_model else interface.subgraph_names
        main.names = naming(main.parameters)
        self._functions[path] = (module, main)
        for node in module.graph.nodes:
            origin = node.meta.get(ORIGIN)
            if node.op == "get_attr":
                *scope, name = path_of(node)
                owner = module.get_submodule(".".join(scope))
                if name in vars(owner):
                    self._constants.setdefault((*path, *scope), {})[name] = vars(owner)[name]
            elif node.op == "call_module" and origin and origin.custom_attributes:
                found = type(module.get_submodule(node.target)).__qualname__
                if found == origin.custom_class:
                    self._attributes[(*path, *path_of(node))] = _decoded(origin.custom_attributes)

    def _forward(self, forward: Forward, path: Path, is_model: bool) -> list[str]:
        root, function = self._functions[path]
        parameters = interface.parameters(self._values, function) if is_model else function.names
        header = statement(Brackets("def forward(", ("self", *parameters), "):"), 1)
        checks = list(interface.checks(self._values, function)) if is_model else []
        header += interface.docstring(root, function) if is_model else []
        return [*header, *checks, *[""] * bool(checks), *forward.body()]

    def _bases(self, module: nn.Module, path: Path) -> list[str]:
        bases: list[type[nn.Module]] = [] if path else [support.CarefulModule]
        bases += [Numbered] * any(is_indexed(module, name) for name in module._modules)
        return [self._values.reference(base) for base in bases or [nn.Module]]

    def _class_name(self, path: Path) -> str:
        if not path:
            return "Model"
        words = [_camel_case(part) for part in path if not part.isdigit()] or [""]
        own = words[-1]
        if path[-1].isdigit():
            own = own.removesuffix("s")
            own += "" if own.endswith(("Layer", "Block")) else "Block"
        outer = words[-2] if len(words) > 1 else ""
        outer = "" if outer in ("If", "ThenBranch", "ElseBranch") else outer
        wishes = [outer + own] if own == "Self" and outer else [own, outer + own]
        name = next((wish for wish in wishes if wish not in self._taken), wishes[-1])
        stem, number = name, 1
        while name in self._taken:
            number += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self._taken.add(name)
        return name

    def _members(self, module: nn.Module, path: Path) -> Iterator[Code]:
        values = self._values
        for name in module._modules:
            yield _setting(name, self._child(module, path, name), "self.add_module")
        for name, parameter in module._parameters.items():
            if parameter is not None:
                flags = [] if parameter.is_floating_point() else ["requires_grad=False"]
                code = call(values.reference(nn.Parameter), self._zeros(parameter), *flags)
                yield _setting(name, code, "self.register_parameter")
        for name, buffer in module._buffers.items():
            if buffer is not None and name in module._non_persistent_buffers_set:
                data = values.spell(buffer, name)
                yield call("self.register_buffer", quoted(name), data, "persistent=False")
            elif buffer is not None:
                yield call("self.register_buffer", quoted(name), self._zeros(buffer))
        for name, value in self._constants.get(path, {}).items():
            yield _setting(name, values.spell(value, name), "setattr", "self")

    def _zeros(self, tensor: Tensor) -> Code:
        sizes = list(map(str, tensor.shape)) or ["()"]
        return call(f"{self._values.library('torch')}.zeros", *sizes, *self._values.dtype(tensor))

    def _adjustments(self) -> Iterator[Code]:
        """What no one layer's constructor can say: casts, tied weights and frozen ones."""
        yield from self._casts
        state = self._model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            check_storable(tensor, name)
        tied = ties(state)
        for name, first in tied.items():
            sides = (member("self", self._model, tuple(each.split("."))) for each in (name, first))
            line = " = ".join(sides)
            if is_name(name.rpartition(".")[2]) and len(INDENT * 2 + line) <= WIDTH:
                yield line
            else:
                yield call(self._values.reference(support.tie), "self", quoted(name), quoted(first))
        parameters = dict(self._model.named_parameters())
        frozen = [name for name, parameter in parameters.items() if not parameter.requires_grad]
        if frozen and len(frozen) == len(parameters):
            yield "self.requires_grad_(False)"
            return
        for name in frozen:
            yield f"{member('self', self._model, tuple(name.split('.')))}.requires_grad_(False)"


def _setting(name: str, value: Code, function: str, *first: str) -> Code:
    if is_name(name):
        return prefixed(f"self.{name} = ", value)
    return call(function, *first, quoted(name), value)


def _camel_case(text: str) -> str:
    words = unnumbered(text).split("_")
    name = "".join(word[:1].upper() + word[1:] for word in words)[:24]
    return name if len(name) > 1 else f"Block{name}"


def _decoded(attributes: tuple[bytes, ...]) -> dict[str, Any]:
    found = (ir.serde.deserialize_attribute(onnx.AttributeProto.FromString(a)) for a in attributes)
    return {each.name: attribute_value(each) for each in found}
