"""The GraphModule classes that conversion returns."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from types import CodeType
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.fx.graph import PythonCode

from ..errors import RUN_FAILURES, blame_node
from ..ops import dtypes
from ..reading.signature import Signature
from ..reading.value_types import with_floats
from .calling import Input, bind_arguments
from .casting import careful, target_dtype
from .origin import INPUT, ORIGIN, ModelInfo
from .output_shapes import trace_shapes
from .saving import get_state, reduce_container, set_state
from .scope import Scope
from .scoped_calls import run_through_scopes


class Subgraph(fx.GraphModule):
    """A graph that is pickled as it stands, where fx would trace it again."""

    def __init__(self, root: nn.Module | None = None, graph: fx.Graph | None = None) -> None:
        super().__init__(root or nn.Module(), graph or fx.Graph(), self.public_class().__name__)
        self._watched: list[Scope] = []

    @classmethod
    def public_class(cls) -> type[Self]:
        # fx gives every instance a class of its own, to hold its `forward`.
        return next(base for base in cls.__mro__ if "<locals>" not in base.__qualname__)

    def recompile(self) -> PythonCode:
        code = super().recompile()
        # fx's own __call__ prints generated source to stderr when a node fails.
        type(self).__call__ = nn.Module.__call__  # type: ignore[method-assign]
        type(self).forward = self._wrapped(type(self).forward)
        return code

    def _wrapped(self, generated: Callable[..., Any]) -> Callable[..., Any]:
        def forward(self: Subgraph, /, *values: Any) -> Any:
            if self._watched:
                return run_through_scopes(self, generated, values)
            return generated(self, *values)

        forward.__code__ = forward.__code__.replace()  # As in _guarded.
        return functools.wraps(generated)(forward)

    def __reduce__(self) -> Any:
        return reduce_container(self.public_class(), get_state(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        set_state(self, state)

    def __copy__(self) -> Self:
        other = self.public_class()()
        set_state(other, get_state(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = other = self.public_class()()
        set_state(other, copy.deepcopy(get_state(self), memo))
        return other


class ConvertedModule(Subgraph):
    """An ONNX model. Takes inputs by position or ONNX name; gives a tensor, or a tuple of them."""

    onnx_info: ModelInfo
    _signature: Signature
    _cast_to = 0
    """The element type of all floats, once `half()` or the like has been called."""
    _mixes_precision = False
    """Whether the file is a 16-bit one, whose float32 parts stay so under `half()`."""

    @property
    def signature(self) -> Signature:
        declared = self._signature
        inputs, optional, outputs = (
            {name: with_floats(kind, self._following) for name, kind in types.items()}
            for types in (declared.inputs, declared.optional_inputs, declared.outputs)
        )
        rule = functools.partial(trace_shapes, self, inputs)
        return replace(
            declared, inputs=inputs, optional_inputs=optional, outputs=outputs, shape_rule=rule
        )

    def _following(self, element_type: int) -> int:
        """What a type of the file has become, if the module was cast."""
        if not self._cast_to or element_type not in dtypes.STANDARD_FLOATS:
            return element_type
        is_narrowed = self._cast_to in (dtypes.FLOAT16, dtypes.BFLOAT16)
        stays = self._mixes_precision and is_narrowed and element_type == dtypes.FLOAT
        return element_type if stays else self._cast_to

    def _widened(self, value: Tensor, element_type: int) -> Tensor:
        """A float input that is narrower than the model could overflow in its first steps."""
        dtype = dtypes.torch_dtype(self._following(element_type))
        if value.itemsize >= dtype.itemsize:
            return value
        # FSDP and functional_call lend a model weights of another type.
        is_lent = not self._mixes_precision and any(
            each.dtype == value.dtype for each in self.parameters()
        )
        return value if is_lent else value.to(dtype)

    @property
    def dynamic_shapes(self) -> dict[str, Any]:
        """For torch.export and torch.onnx.export: frees each size that the signature leaves open.

        torch fixes a size that is 0 or 1 in the example, so give larger ones.
        """
        required = (each for each in self._inputs() if not each.has_default)
        return {each.parameter: each.dynamic_shape() for each in required}

    def _inputs(self) -> tuple[Input, ...]:
        inputs = []
        for node in self.graph.find_nodes(op="placeholder"):
            name, kind = node.meta.get(INPUT, (node.target, None))
            inputs.append(Input(name, str(node.target), kind, bool(node.args)))
        return tuple(inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if dtype := target_dtype(fn):
            self._cast_to = dtypes.ELEMENT_TYPES[dtype]
        super()._apply(careful(self, fn), recurse)  # type: ignore[no-untyped-call]
        return self

    def _wrapped(self, generated: Callable[..., Any]) -> Callable[..., Any]:
        return _guarded(generated, self._inputs())


def _guarded(generated: Callable[..., Any], inputs: tuple[Input, ...]) -> Callable[..., Any]:
    def forward(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        values = bind_arguments(inputs, args, kwargs, self._widened)
        try:
            if self._watched:
                return run_through_scopes(self, generated, values)
            return generated(self, *values)
        except RUN_FAILURES as error:
            if not torch.compiler.is_dynamo_compiling():  # It cannot read tracebacks.
                _blame(error)
            raise

    # torch.compile counts recompilations by code object, and must not count other models'.
    forward.__code__ = forward.__code__.replace()
    return functools.wraps(generated)(forward)


def _blame(error: Exception) -> None:
    """Raises a NodeError for the innermost ONNX node that was running. Costs nothing until then."""
    origin = None
    trace = error.__traceback__
    while trace is not None:
        frame = trace.tb_frame
        module = frame.f_locals.get("self")
        if isinstance(module, Subgraph) and frame.f_code is _generated_code(module):
            index = module._lineno_map.get(trace.tb_lineno - frame.f_code.co_firstlineno)
            if index is not None:
                origin = list(module.graph.nodes)[index].meta.get(ORIGIN, origin)
        trace = trace.tb_next
    blame_node(error, origin)


def _generated_code(module: Subgraph) -> CodeType:
    forward = type(module).forward
    return getattr(forward, "__wrapped__", forward).__code__
