"""The base class of operators, and the annotations that say how each input arrives."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from enum import Enum, auto
from functools import wraps
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform, overload

import torch
from torch import Tensor, fx, nn

from .dtypes import FLOAT, NAMES, STANDARD_FLOATS, torch_dtype
from .onnx_nodes import as_onnx_node, is_traced_for_onnx
from .tracing import call_as_leaf, guarding_sizes, is_jit_tracing

ML = "ai.onnx.ml"
MICROSOFT = "com.microsoft"
BRIDGE = "onnx2torch_bridge"
"""The domain of the small steps that stand beside stock layers, or cross to and from the host."""

_LONGEST_SHOWN = 32
_TYPES = ("to_", "dtype", "element_type", "output_dtype")
_UNDER_CONSTRUCTION = "_under_construction"
_TORCH_STATE = frozenset(vars(nn.Module()))


class Slot(Enum):
    """The form in which `forward` takes an input."""

    TENSOR = auto()
    FIXED = auto()
    SCALAR = auto()
    VECTOR = auto()
    HOST = auto()
    INDEX = auto()


Fixed = Annotated[Tensor, Slot.FIXED]
"""A tensor that is stored in the state_dict but never trained: a scale, a statistic, a table."""
HostInt = Annotated[int, Slot.SCALAR]
HostFloat = Annotated[float, Slot.SCALAR]
HostBool = Annotated[bool, Slot.SCALAR]
HostInts = Annotated[tuple[int, ...], Slot.VECTOR]
HostFloats = Annotated[tuple[float, ...], Slot.VECTOR]
HostIntOrInts = Annotated[int | tuple[int, ...], Slot.HOST]
"""An int for a value of rank 0, else a tuple."""
Index = Annotated[Tensor | int, Slot.INDEX]
"""An int when the value has rank 0 and is already on the host, else a tensor."""

CONTEXT_KEYWORDS = frozenset({"outputs", "captures", "input_types", "output_types", "body_shapes"})
"""Keywords that are not ONNX attributes. A class that declares one is told, about its node:

outputs: how many outputs it has.
captures: how many trailing arguments are outer values, to be passed on to its subgraphs.
input_types, output_types: the element type of each input or output; 0 where it is not known.
body_shapes: hints at the shapes that its subgraph returns; None where a size or rank is not known.
"""


@dataclass_transform(kw_only_default=True, eq_default=False)
class Op(nn.Module):
    """An ONNX operator. Annotated fields are its attributes; `forward` takes its inputs.

    An attribute named like a member of nn.Module ends in an underscore (`to_`). Lists arrive as
    tuples, and subgraphs as modules that return a tuple. `__post_init__` raises ValueError for
    what it cannot honour. `forward` returns a tuple only if the node has several outputs.

    Setting an attribute later works out again all that `__post_init__` made.
    """

    onnx_op: ClassVar[tuple[str, str]]

    # Traits, which passes ask about. Each default is the one under which a pass does nothing.
    elementwise: ClassVar[bool] = False
    """Whether each element of the result depends only on those at its place, after broadcasting."""
    moves_elements: ClassVar[bool] = False
    """Whether it only copies elements of its first input, or of all inputs if they are variadic."""
    keeps_elements: ClassVar[bool] = False
    """Whether it only reshapes or transposes, so that a weight is still that weight."""
    per_sample: ClassVar[bool] = False
    """Whether it treats each row of its first input, along axis 0, alone."""
    fresh: ClassVar[bool] = False
    """Whether its results never share memory with its inputs."""
    blocks_gradients: ClassVar[bool] = False
    foldable: ClassVar[bool] = False
    """Whether to compute it while converting, if it is neither elementwise nor a move."""
    random: ClassVar[bool] = False
    reads_data: ClassVar[bool] = False
    """Whether it must wait for the device, because a shape or a branch depends on values."""
    host_result: ClassVar[int] = 0
    """If `forward` returns a Python number in place of a scalar tensor, its element type."""

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, eq=False, repr=False)(cls)
        cls.__init__ = _marking_construction(cls.__init__)  # type: ignore[method-assign]
        # A default left on the class would hide a submodule or buffer of the same name.
        for field in fields(cls):  # type: ignore[arg-type]
            if field.name in vars(cls):
                delattr(cls, field.name)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # The generated __init__ does not call nn.Module's.
        self = super().__new__(cls)
        nn.Module.__init__(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if _UNDER_CONSTRUCTION in vars(self) or name not in _attribute_names(self):
            super().__setattr__(name, value)
        else:
            rebuild(self, {name: tuple(value) if isinstance(value, list) else value})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], fx.Proxy):
            return call_as_leaf(args[0].tracer, self, args)
        if is_jit_tracing():
            with guarding_sizes():
                return super().__call__(*args, **kwargs)
        if torch.compiler.is_exporting() and is_traced_for_onnx() and not kwargs:
            return as_onnx_node(self, args, super().__call__(*args), CONTEXT_KEYWORDS)
        return super().__call__(*args, **kwargs)

    def keywords(self) -> dict[str, Any]:
        """The constructor's arguments, less those that hold their default."""
        return {
            field.name: value
            for field in fields(self)  # type: ignore[arg-type]
            if not _is_default(value := getattr(self, field.name), field.default)
        }

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name.rstrip('_')}={NAMES.get(value, value) if name in _TYPES else _shown(value)}"
            for name, value in self.keywords().items()
            if not isinstance(value, nn.Module)
        )


def _marking_construction(init: Callable[..., None]) -> Callable[..., None]:
    @wraps(init)
    def marked(self: Op, /, *args: Any, **kwargs: Any) -> None:
        is_outermost = _UNDER_CONSTRUCTION not in vars(self)
        vars(self)[_UNDER_CONSTRUCTION] = True
        init(self, *args, **kwargs)
        if is_outermost:
            del vars(self)[_UNDER_CONSTRUCTION]

    return marked


def _attribute_names(operator: Op) -> list[str]:
    return [field.name for field in fields(operator) if field.init]  # type: ignore[arg-type]


def rebuild(operator: Op, changes: dict[str, Any]) -> None:
    """Gives an operator the members of a new one. Hooks, and members added since, stay."""
    given = {name: getattr(operator, name) for name in _attribute_names(operator)}
    changed = given | changes
    with torch.device("cpu"):
        new, old = type(operator)(**changed), type(operator)(**given)
    subgraphs = {each for each in changed.values() if isinstance(each, nn.Module)}
    _carry_over(operator, old, new, subgraphs)
    for name in _members(old).keys() & _members(operator).keys():
        delattr(operator, name)
    for name, member in _members(new).items():
        if name in new._buffers:
            operator.register_buffer(name, member, name not in new._non_persistent_buffers_set)
        else:
            nn.Module.__setattr__(operator, name, member)


def _members(module: nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _TORCH_STATE}
    return plain | module._parameters | module._buffers | module._modules


def _carry_over(operator: Op, as_built: Op, new: Op, subgraphs: set[nn.Module]) -> None:
    """Gives `new` the device, float type, mode and parameters that `operator` has by now."""
    held = dict(operator.named_buffers()) | dict(operator.named_parameters())
    device, dtype = None, None
    for name, made in (*as_built.named_buffers(), *as_built.named_parameters()):
        now = held.get(name, made)
        device = now.device
        dtype = dtype if now.dtype == made.dtype else now.dtype
    for path, part in new.named_modules(subgraphs):
        part.training = operator.training
        for name, buffer in part.named_buffers(recurse=False):
            part._buffers[name] = buffer.to(device, dtype if buffer.is_floating_point() else None)
        for name, made in part.named_parameters(recurse=False):
            trained = held.get(f"{path}.{name}".lstrip("."))
            if part is new and name in _attribute_names(new):
                continue
            if isinstance(trained, nn.Parameter) and trained.shape == made.shape:
                part._parameters[name] = trained
            else:
                made.data = made.data.to(device, dtype)


def _shown(value: object) -> str:
    # A forest's attributes have hundreds of thousands of entries.
    is_long = isinstance(value, tuple) and len(value) > _LONGEST_SHOWN
    return f"({', '.join(map(repr, value[:4]))}, ...)" if is_long else repr(value)  # type: ignore[index]


def _is_default(value: object, default: object) -> bool:
    return default is not MISSING and type(value) is type(default) and value == default


class Elementwise(Op):
    elementwise = fresh = True


class Rearranging(Op):
    moves_elements = keeps_elements = True


class Placed(Op):
    """An operator that picks its output's device or type, and so has to follow `Module.to`."""

    def place(self, element_type: int = FLOAT) -> None:
        """Call this from `__post_init__`, with the type that the operator makes."""
        self.declared_dtype = torch_dtype(element_type)
        self.follows_module = element_type in STANDARD_FLOATS
        dtype = self.declared_dtype if self.follows_module else torch.int64
        self.anchor: Tensor
        self.register_buffer("anchor", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def made_dtype(self) -> torch.dtype:
        return self.anchor.dtype if self.follows_module else self.declared_dtype


def first(count: int, *results: Any) -> Any:
    """Trims an operator's results to the outputs that its node has."""
    return results[0] if count == 1 else results[:count]


def check_choice(attribute: str, value: object, *choices: object) -> None:
    if value not in choices:
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{attribute} is {value!r}, but must be one of {allowed}")


BUILT_IN: dict[tuple[str, str], type[Op]] = {}

OpClass = TypeVar("OpClass", bound=type[Op])


@overload
def op(cls: OpClass, /) -> OpClass: ...
@overload
def op(*, domain: str = "", name: str | None = None) -> Callable[[OpClass], OpClass]: ...
def op(cls: Any = None, /, *, domain: str = "", name: str | None = None) -> Any:
    """Registers a built-in operator, by default under the name of its class."""

    def register(cls: OpClass) -> OpClass:
        cls.onnx_op = (domain, name or cls.__name__)
        BUILT_IN[cls.onnx_op] = cls
        return cls

    return register if cls is None else register(cls)
