"""The modules that stand for the original model's own: blocks, Sequentials and containers."""

import linecache
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import fx, nn

from ..ops.tracing import is_jit_tracing
from . import saving
from .hooks import has_forward_hooks
from .recurrent_tracing import with_traceable_recurrence
from .steps import Step, graph_of, steps_of
from .tracers import call_traced

CHAIN_META = "_onnx_meta"
"""The attribute in which a Sequential's child holds what an fx node would have in `meta`."""

_OURS = "_stands_for_block"


class Indexed(nn.Module):
    """Its children can be indexed by name or number."""

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in (*self._modules, *self._parameters) if name.isdigit())

    def _key(self, index: int | str) -> str:
        if isinstance(index, str):
            return index
        # Numbers keep their meaning where the file leaves gaps, as for a layer that was fused away.
        numbers = self._numbers()
        number = index + numbers[-1] + 1 if index < 0 and numbers else index
        if number not in numbers:
            raise IndexError(f"there is no child {index}; the numbered ones are {numbers}")
        return str(number)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):
            return [getattr(self, str(number)) for number in self._numbers()][index]
        return getattr(self, self._key(index))

    def __setitem__(self, index: int | str, module: nn.Module) -> None:
        setattr(self, self._key(index), module)


@saving.stored_as("scope")
class Container(Indexed):
    """Holds modules that its parent calls."""

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self[:]))

    def __len__(self) -> int:
        return len(self._numbers())

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> Any:
        return saving.reduced("scope", {}, saving.attributes(self))


class _Code(NamedTuple):
    function: Callable[..., Any]
    source: str
    steps_by_line: dict[int, int | None]


class Block(nn.Module):
    """A module of the original model. Blocks of one name and one signature share a class."""

    steps: Sequence[Step]
    _run: Callable[..., Any]

    @property
    def graph(self) -> fx.Graph:
        """A copy of what `forward` does. Assign an edited one to change that."""
        return graph_of(self.steps)

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        self._take(steps_of(graph))

    @property
    def code(self) -> str:
        return _code_of(self.steps).source

    def step_at(self, line: int) -> Step | None:
        """The step on a line of the generated function, counted from its first."""
        index = _code_of(self.steps).steps_by_line.get(line)
        return None if index is None else self.steps[index]

    def _take(self, steps: Sequence[Step]) -> None:
        run = with_traceable_recurrence(_code_of(steps).function, steps)
        vars(self).update(steps=tuple(steps), _run=run)

    def __reduce__(self) -> Any:
        own = next(cls for cls in type(self).__mro__ if _OURS in vars(cls))
        name, parameters, is_indexed = vars(own)[_OURS]
        data = {"name": name, "parameters": parameters, "is_indexed": is_indexed}
        attributes = saving.attributes(self, without=("steps", "_run"))
        state = {"nodes": saving.stored_steps(self.steps), "attributes": attributes}
        return saving.reduced("block", data, state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._take(saving.restored_steps(state["nodes"]))


def make_block(name: str, steps: Sequence[Step], *, is_indexed: bool) -> Block:
    parameters = tuple(step.name for step in steps if step.op == "placeholder")
    block = _empty_block(name, parameters, is_indexed)
    block._take(steps)
    return block


@saving.stored_as("block")
def _empty_block(name: str, parameters: tuple[str, ...], is_indexed: bool) -> Block:
    return _block_class(name, parameters, is_indexed)()


@lru_cache(maxsize=4096)
def _block_class(name: str, parameters: tuple[str, ...], is_indexed: bool) -> type[Block]:
    """`forward` is generated too, since tools read its signature."""
    arguments = ", ".join(("self", *parameters))
    is_proxy = f" or _isinstance({parameters[0]}, _Proxy)" if parameters else ""
    source = (
        f"def forward({arguments}):\n"
        f"    if _is_tracing(){is_proxy}:\n"
        f"        return _call_traced({arguments})\n"
        f"    return self._run({arguments})\n"
    )
    names = {"_isinstance": isinstance, "_Proxy": fx.Proxy, "_is_tracing": is_jit_tracing}
    forward = _function(source, {**names, "_call_traced": _call_block_traced})
    members = {"forward": forward, "__module__": __name__, _OURS: (name, parameters, is_indexed)}
    return type(name, (Block, Container) if is_indexed else (Block,), members)


def _call_block_traced(block: Block, *inputs: Any) -> Any:
    return call_traced(block, lambda: block.steps, block._run, inputs)


class _Listed:
    """Steps as a cache key. Equal blocks then share their code, and torch.compile's work on it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.text = repr([step[:-1] for step in steps])

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Listed) and self.text == other.text


def _code_of(steps: Sequence[Step]) -> _Code:
    return _generated(_Listed(steps))


@lru_cache(maxsize=1024)
def _generated(listed: _Listed) -> _Code:
    code = graph_of(listed.steps).python_code("self")
    return _Code(_function(code.src, dict(code.globals)), code.src, code._lineno_map or {})


def _function(source: str, names: dict[str, Any]) -> Callable[..., Any]:
    file = f"<block {hash(source) & 0xFFFFFFFFFFFF:x}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec", dont_inherit=True), names)
    function: Callable[..., Any] = names.pop("forward")
    return function


@saving.stored_as("sequential")
def make_sequential(name: str) -> nn.Sequential:
    return nn.Sequential() if name == "Sequential" else _sequential_class(name)()


@lru_cache(maxsize=1024)
def _sequential_class(name: str) -> type[nn.Sequential]:
    def reduce(self: nn.Sequential) -> Any:
        return saving.reduced("sequential", {"name": name}, saving.attributes(self))

    return type(name, (nn.Sequential,), {"__module__": __name__, "__reduce__": reduce, _OURS: name})


def stands_for_block(module: nn.Module) -> bool:
    """Whether its class is one that conversion made, and no subclass."""
    return _OURS in vars(type(module))


def is_transparent(module: nn.Module) -> bool:
    """Whether it is sure to do no more than call its steps, or its children in turn."""
    is_plain = type(module) is nn.Sequential or stands_for_block(module)
    return is_plain and not has_forward_hooks(module)
