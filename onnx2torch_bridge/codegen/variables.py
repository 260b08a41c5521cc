"""Names the variables of a `forward`. A name is used again once its value is dead, which frees it.

A value that only replaces the one before it keeps that one's name. Such a chain is plain `x` unless
it has to wait for other work; then it is named after the layer that began it.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import count

from torch import fx, nn

from ..ir_tools.naming import identifier, snake_case, variable
from ..ir_tools.schemas import newest_schema
from ..module.origin import ELEMENT_TYPE, ORIGIN
from ..ops.dtypes import BOOL
from ..ops.host import ToHost
from .steps import Function, Step, is_arithmetic
from .values import GLOBALS

PLAIN = ("x", "y", "z")
_LONGEST = 24
_SMALL_SCOPE = 8
_TRANSFORMS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "If", "Loop", "Scan")


def unnumbered(text: str) -> str:
    """An identifier, less the number that made it unique."""
    return re.sub(r"(^|_)[\d_]+$", "", identifier(text))


def stem(text: str) -> str:
    """A short variable name."""
    words = snake_case(unnumbered(text)).split("_")
    while len(words) > 1 and len("_".join(words)) > _LONGEST:
        words.pop(0)
    name = "_".join(filter(None, words))[:_LONGEST]
    return variable(name) if len(name) > 1 else "x"


def free_name(wishes: list[str], is_taken: Callable[[str], bool]) -> str:
    def candidates() -> Iterator[str]:
        yield from wishes
        yield from (f"{wishes[-1].rstrip('_')}_{number}" for number in count(2))

    return next(name for name in candidates() if name not in GLOBALS and not is_taken(name))


class Variables:
    def __init__(
        self,
        function: Function,
        root: fx.GraphModule,
        reserved: set[str],
        results: Mapping[fx.Node, str],
    ) -> None:
        """`results` gives names to the values that are returned."""
        self._root, self._steps, self._results = root, function.steps, results
        self._depth = len(function.scope)
        self.names = dict(zip(function.parameters, function.names, strict=True))
        self._last = {value: i for i, step in enumerate(self._steps) for value in step.reads}
        self._last.update(dict.fromkeys(function.returned, len(self._steps)))
        self._born = {v: i for i, step in enumerate(self._steps) for v in step.results if v}
        self._next = dict(self._links())
        self._previous = {later: earlier for earlier, later in self._next.items()}
        self.freed: list[list[str]] = []
        """For each step, the names of the tensors that it is the last to read."""
        live = {name for value, name in self.names.items() if value in self._last} | reserved
        for index, step in enumerate(self._steps):
            dead = [v for v in step.reads if self._last[v] == index and v in self.names]
            live -= {self.names[value] for value in dead}
            self.freed.append(
                [self.names[v] for v in dead if v in self._born and not is_arithmetic(v)]
            )
            for value in step.results:
                if value in self._last:
                    self.names[value] = free_name(self._wishes(value, step), live.__contains__)
                    live.add(self.names[value])

    def _links(self) -> Iterator[tuple[fx.Node, fx.Node]]:
        for index, step in enumerate(self._steps):
            tensors = [v for v in step.reads if v.op != "get_attr" and not is_arithmetic(v)]
            result = step.results[0]
            if result and not step.unpacks and tensors and not is_arithmetic(result):
                is_layout = self._op_type(step) in ("Reshape", "Expand", "Slice")
                is_last = self._last[tensors[0]] == index
                if (len(tensors) == 1 or is_layout) and is_last and self._keeps_meaning(step):
                    yield tensors[0], result

    def _keeps_meaning(self, step: Step) -> bool:
        """Whether the name of its input would be fair to its result."""
        module = self._module(step)
        if module is None or isinstance(module, ToHost) or self._op_type(step) in _TRANSFORMS:
            return False
        return not self._description(step) and next(module.parameters(), None) is None

    def _module(self, step: Step) -> nn.Module | None:
        """None where a scope or a function is called."""
        is_layer = isinstance(step.action, fx.Node) and step.path
        return self._root.get_submodule(".".join(step.path)) if is_layer else None

    def _wishes(self, value: fx.Node, step: Step) -> list[str]:
        if value in self._results:
            return [self._results[value]]
        if is_arithmetic(value):
            return [_number_name(value)]
        if isinstance(self._module(step), ToHost):
            origin = value.meta.get(ORIGIN)
            return ["condition" if origin and origin.op_type == "If" else "values"]
        earlier = self._previous.get(value)
        if earlier in self._born:
            return [self.names[earlier]]
        chain = [value]
        while chain[-1] in self._next:
            chain.append(self._next[chain[-1]])
        waits = any(self._last.get(each, 0) > self._born[each] + 1 for each in chain)
        description = self._description(step)
        if step.unpacks:
            return _part_wishes(value)
        description = description or (self._scope_name(step) if waits else "")
        if waits and (description or earlier):
            return [description or self.names[earlier]]  # type: ignore[index]
        if description:
            return ["x", description] if len(chain) == 1 else [*PLAIN, description]
        return [*PLAIN, stem(step.path[-1]) if step.path else "x"]

    def _scope_name(self, step: Step) -> str:
        """The name of the small scope that a step lies in, such as a quantised layer's."""
        scope = step.path[:-1]
        if len(scope) <= self._depth or scope[-1].isdigit():
            return ""
        is_small = len(self._root.get_submodule(".".join(scope))._modules) <= _SMALL_SCOPE
        return stem(scope[-1]) if is_small else ""

    def _description(self, step: Step) -> str:
        """The name of the module that is called, if it says more than what the operator is."""
        if not step.path or step.path[-1].isdigit():
            return ""
        name = stem(step.path[-1])
        if (module := self._module(step)) is not None:
            kind = type(module).__name__
            letters = name.replace("_", "").rstrip("0123456789")
            kinds = (kind.lower(), self._op_type(step).lower())
            if any(each and (letters in each or letters.endswith(each)) for each in kinds):
                return ""
        return "" if name in (*PLAIN, "self_") else name

    def _op_type(self, step: Step) -> str:
        origin = step.action.meta.get(ORIGIN) if isinstance(step.action, fx.Node) else None
        return origin.op_type if origin else ""


def _part_wishes(node: fx.Node) -> list[str]:
    """For one of several results: its name in the file, or else in the standard."""
    origin = node.meta.get(ORIGIN)
    names = []
    if origin and node.target is operator.getitem and isinstance(index := node.args[1], int):
        schema = newest_schema(origin.domain, origin.op_type)
        formal = [each.name for each in schema.outputs] if schema else []
        names = [*origin.outputs[index : index + 1], *formal[index : index + 1] * (len(formal) > 1)]
    telling = [stem(name) for name in names if re.fullmatch(r"[A-Za-z_]{2,16}", name)]
    return telling[:1] or [*PLAIN, "part"]


def _number_name(node: fx.Node) -> str:
    if node.target is getattr or any(isinstance(each, slice | tuple) for each in node.args):
        return "shape"
    return "size" if node.meta.get(ELEMENT_TYPE) != BOOL else "condition"
