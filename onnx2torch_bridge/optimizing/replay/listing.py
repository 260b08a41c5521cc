"""Straight-line code as a flat list of calls, and the Python function that runs one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from ...errors import blame_node
from ...module.origin import ORIGIN, Origin

_ORIGINS = "__origins__"


@dataclass(frozen=True, slots=True)
class Ref:
    """A value that is known only when running. Any other argument is a constant."""

    number: int


@dataclass(slots=True)
class Instruction:
    result: Any
    """A Ref, a tuple of results to unpack into, or None."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None
    compilable: bool = False

    @property
    def reads(self) -> list[Ref]:
        return refs((self.args, self.kwargs))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Applies `change` to whatever lies inside tuples, lists, dicts and slices."""
    if isinstance(value, tuple):
        return tuple([mapped(change, item) for item in value])
    if isinstance(value, list):
        return [mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped(change, (value.start, value.stop, value.step)))
    return change(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def refs(value: Any) -> list[Ref]:
    return [leaf for leaf in leaves(value) if type(leaf) is Ref]


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


@dataclass
class Listing:
    inputs: Sequence[Ref]
    steps: list[Instruction]
    output: Any

    def function(self) -> Callable[..., Any]:
        """Every callee and constant is a global, so no text from a model enters the source."""
        names: dict[str, Any] = {}

        def written(value: Any) -> str:
            if type(value) is Ref:
                return f"v{value.number}"
            if not refs(value):
                names[name := f"c{len(names)}"] = value
                return name
            if isinstance(value, slice):
                return f"slice{written((value.start, value.stop, value.step))}"
            if isinstance(value, dict):
                return f"dict({written(list(value.items()))})"
            items = "".join(f"{written(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"

        lines = []
        needed = set(refs(self.output))
        for step in reversed(self.steps):
            callee = step.function
            parts = [written(arg) for arg in step.args]
            for key, value in step.kwargs.items():
                parts.append(
                    f"{key}={written(value)}"
                    if key.isidentifier()
                    else f"**{written({key: value})}"
                )
            callee = callee.forward if isinstance(callee, nn.Module) else callee
            line = f"{_target(step.result)} = {written(callee)}({', '.join(parts)})"
            # Freeing a tensor at once lets the next one reuse memory that is still in the cache.
            finished = {*step.reads, *refs(step.result)} - needed
            needed |= finished
            lines.append(line + "".join(f"; del v{ref.number}" for ref in finished))
        header = f"def run({', '.join(map(written, self.inputs))}):"
        source = "\n ".join([header, *reversed(lines), f"return {written(self.output)}"])
        names[_ORIGINS] = {line: step.origin for line, step in enumerate(self.steps, 2)}
        exec(compile(source, "<optimized>", "exec"), names)
        function: Callable[..., Any] = names.pop("run")
        return function


def listing_of(nodes: Sequence[Any]) -> tuple[Listing, list[fx.Node], list[fx.Node]]:
    """These nodes on their own, with the values that they take and those that they must give."""
    inside = set(nodes)
    taken = (source for node in nodes for source in node.all_input_nodes if source not in inside)
    inputs = list(dict.fromkeys(taken))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    numbers = {node: Ref(number) for number, node in enumerate([*inputs, *nodes])}
    steps = [instruction_of(node, numbers) for node in nodes]
    listing = Listing(linked(inputs, numbers), steps, linked(tuple(outputs), numbers))
    return listing, inputs, outputs


def instruction_of(node: Any, numbers: dict[fx.Node, Ref]) -> Instruction:
    args, kwargs = linked((node.args, node.kwargs), numbers)
    return Instruction(numbers[node], node.target, args, kwargs, node.meta.get(ORIGIN))


def linked(value: Any, numbers: dict[fx.Node, Any]) -> Any:
    return mapped(lambda arg: numbers[arg] if isinstance(arg, fx.Node) else arg, value)


def _target(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"({''.join(f'{_target(part)}, ' for part in result)})"
    return f"v{result.number}" if type(result) is Ref else "_"


def blame(error: Exception) -> None:
    """Raises a NodeError for the innermost step that was running, if its ONNX node is known."""
    origin, trace = None, error.__traceback__
    while trace is not None:
        origin = trace.tb_frame.f_globals.get(_ORIGINS, {}).get(trace.tb_lineno) or origin
        trace = trace.tb_next
    blame_node(error, origin)
