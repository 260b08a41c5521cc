"""Spells a node as a Python expression."""

import inspect
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from ..ir_tools.naming import Path
from ..module.blocks import Block, Container
from ..ops.base import Op
from .plain_calls import Size
from .statements import is_numbered, path_of
from .templates import blank
from .text import Brackets, Code, call, collection, flat, is_name, named_argument, quoted
from .values import Values

_COMPARISON, _UNARY, _ATOM = 0, 6, 7
_INFIX: dict[Any, tuple[str, int]] = {
    operator.eq: ("==", _COMPARISON),
    operator.ne: ("!=", _COMPARISON),
    operator.lt: ("<", _COMPARISON),
    operator.le: ("<=", _COMPARISON),
    operator.gt: (">", _COMPARISON),
    operator.ge: (">=", _COMPARISON),
    operator.or_: ("|", 1),
    operator.and_: ("&", 2),
    operator.add: ("+", 4),
    operator.sub: ("-", 4),
    operator.mul: ("*", 5),
    operator.truediv: ("/", 5),
    operator.floordiv: ("//", 5),
    operator.mod: ("%", 5),
    operator.matmul: ("@", 5),
}
_PREFIX: dict[Any, str] = {operator.neg: "-", operator.invert: "~"}


def member(owner: str, module: Any, path: Path) -> str:
    """The code that reaches `path` from `module`, which is spelled `owner`."""
    for name in path:
        if is_name(name):
            owner = f"{owner}.{name}"
        elif is_indexed(module, name):
            owner = f"{owner}[{name}]"
        elif is_dict(module) and name in module._modules:
            owner = f"{owner}[{quoted(name)}]"
        else:
            owner = f"getattr({owner}, {quoted(name)})"
        module = getattr(module, name)
    return owner


def is_indexed(module: nn.Module, name: str) -> bool:
    is_number = name.isascii() and name.isdigit() and name == str(int(name))
    if not is_number or name not in module._modules:
        return False
    return is_numbered(module) or isinstance(module, Block | fx.GraphModule)


def is_dict(module: nn.Module) -> bool:
    """Whether it is written as an nn.ModuleDict."""
    if type(module) is Container:
        return bool(module._modules) and not any(
            hasattr(nn.ModuleDict, name)
            for name in (*module._modules, *module._parameters, *module._buffers)
        )
    return type(module) is nn.ModuleDict


class Expressions:
    def __init__(
        self, values: Values, owner: nn.Module, names: Mapping[fx.Node, str], inlined: set[fx.Node]
    ) -> None:
        self._values, self._owner, self._names, self._inlined = values, owner, names, inlined

    def argument(self, value: Any) -> Code:
        if isinstance(value, fx.Node):
            return self.node(value) if value in self._inlined else self._names[value]
        if isinstance(value, Size):
            return blank("size", value)
        if isinstance(value, slice):
            return call("slice", *map(self.argument, (value.start, value.stop, value.step)))
        if isinstance(value, dict):
            entries = (self._values.entry(key, self.argument(item)) for key, item in value.items())
            return collection("{}", entries)
        if isinstance(value, tuple | list):
            return collection("()" if isinstance(value, tuple) else "[]", map(self.argument, value))
        if isinstance(value, str):
            return quoted(value)
        return self._values.spell(value)

    def node(self, node: fx.Node) -> Code:
        if node.op == "output":
            return self.argument(node.args[0])
        if node.op == "get_attr":
            return member("self", self._owner, path_of(node))
        args, kwargs = node.args, node.kwargs
        if node.op == "call_module":
            function = member("self", self._owner, path_of(node))
            module = self._owner.get_submodule(str(node.target))
            if isinstance(module, Op) and not kwargs:
                args, kwargs = _with_names(type(module), args)
        elif node.op == "call_method":
            function, args = self._attribute(args[0], str(node.target)), args[1:]
        elif spelled := self._operator(node):
            return spelled
        else:
            function = self._values.reference(node.target)
        named = (named_argument(name, self.argument(value)) for name, value in kwargs.items())
        code = call(function, *map(self.argument, args), *named)
        return replace(code, can_break="(" not in function)

    def _operator(self, node: fx.Node) -> str:
        target, args = node.target, node.args
        if target in _INFIX:
            sign, level = _INFIX[target]
            left = self._operand(args[0], level + (level == _COMPARISON))
            return f"{left} {sign} {self._operand(args[1], level + 1)}"
        if target in _PREFIX:
            return f"{_PREFIX[target]}{self._operand(args[0], _ATOM)}"
        if target is getattr and len(args) == 2 and isinstance(args[1], str):
            return self._attribute(args[0], args[1])
        if target is operator.getitem:
            is_several = isinstance(args[1], tuple) and len(args[1]) > 1
            indices: Any = args[1] if is_several else [args[1]]
            return f"{self._operand(args[0], _ATOM)}[{', '.join(map(self._index, indices))}]"
        if target is torch.sym_sqrt:  # Its own name is private.
            return f"{self._values.library('torch')}.sym_sqrt({flat(self.argument(args[0]))})"
        return ""

    def _attribute(self, owner: Any, name: str) -> str:
        spelled = self._operand(owner, _ATOM)
        return f"{spelled}.{name}" if is_name(name) else f"getattr({spelled}, {quoted(name)})"

    def _index(self, index: Any) -> str:
        if not isinstance(index, slice):
            return flat(self.argument(index))
        bounds = (index.start, index.stop, index.step)
        start, stop, step = ("" if each is None else flat(self.argument(each)) for each in bounds)
        is_simple = all(re.fullmatch(r"-?\w*", each) for each in (start, stop, step))
        pieces = [start, ":", stop, *([":", step] if step else [])]
        return ("" if is_simple else " ").join(filter(None, pieces)).replace(": :", "::")

    def _operand(self, value: Any, least: int) -> str:
        level = _ATOM
        if isinstance(value, fx.Node) and value in self._inlined:
            level = _UNARY if value.target in _PREFIX else level
            level = _INFIX[value.target][1] if value.target in _INFIX else level
        spelled = self.argument(value)
        return flat(spelled if level >= least else Brackets("(", (spelled,)))


@cache
def _inputs(forward: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(forward).parameters.values())[1:]


def _with_names(cls: type[Op], args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A row of bare numbers and Nones says little, so those are passed by name."""
    inputs = _inputs(cls.forward)
    bare = [index for index, value in enumerate(args) if not isinstance(value, fx.Node)]
    is_plain = all(each.kind == each.POSITIONAL_OR_KEYWORD for each in inputs)
    if not is_plain or len(args) > len(inputs) or (len(bare) < 2 and None not in args):
        return args, {}
    rest = zip(inputs[bare[0] :], args[bare[0] :], strict=False)
    return args[: bare[0]], {
        each.name: value for each, value in rest if value is not None or each.default is not None
    }
