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

    @property
    def signature(self) -> Signature:
        inputs, outputs = (
            {name: with_floats(kind, self._cast_to) for name, kind in types.items()}
            for types in (self._signature.inputs, self._signature.outputs)
        )
        rule = functools.partial(trace_shapes, self, inputs)
        return replace(self._signature, inputs=inputs, outputs=outputs, shape_rule=rule)

    @property
    def dynamic_shapes(self) -> dict[str, Any]:
        """For torch.export and torch.onnx.export: frees each size that the signature leaves open.

        torch fixes a size that is 0 or 1 in the example, so give larger ones.
        """
        return {each.parameter: each.dynamic_shape() for each in self._inputs()}

    def _inputs(self) -> tuple[Input, ...]:
        inputs = []
        for node in self.graph.find_nodes(op="placeholder"):
            name, kind = node.meta.get(INPUT, (node.target, None))
            inputs.append(Input(name, str(node.target), kind))
        return tuple(inputs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probes = {fn(torch.empty(0, dtype=dtype)).dtype for dtype in (torch.float32, torch.float64)}
        if len(probes) == 1:
            self._cast_to = dtypes.ELEMENT_TYPES[probes.pop()]
            fn = sparing(self, functools.partial(cast_carefully, fn))
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _wrapped(self, generated: Callable[..., Any]) -> Callable[..., Any]:
        return _guarded(generated, self._inputs())


def sparing(model: nn.Module, cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A BatchNorm whose variances exceed float16 stays float32, as in mixed precision."""
    largest = torch.finfo(torch.float16).max
    spared: list[object] = []
    for layer in model.modules() if cast(torch.empty(0)).dtype == torch.float16 else ():
        variance = layer.running_var if isinstance(layer, nn.modules.batchnorm._BatchNorm) else None
        if type(variance) is Tensor and not variance.is_meta and (variance > largest).any():
            spared += [layer.running_mean, variance, *layer.parameters()]
            spared += [parameter.grad for parameter in layer.parameters()]
    by_id = {id(tensor): tensor for tensor in spared}
    return lambda x: x.to(cast(x).device, torch.float32) if id(x) in by_id else cast(x)


def cast_carefully(cast: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    result = cast(tensor)
    if not tensor.is_floating_point() or result.dtype == tensor.dtype:
        return result
    if tensor.itemsize == 1:  # float8 is a form of quantisation, like int8.
        return tensor.to(result.device)
    largest = torch.finfo(result.dtype).max
    if largest >= torch.finfo(tensor.dtype).max:
        return result
    # A mask of -3.4e38 would become -inf, and 0 times that is NaN.
    return cast(tensor.clamp(-largest, largest).where(tensor.isfinite(), tensor))


def _guarded(generated: Callable[..., Any], inputs: tuple[Input, ...]) -> Callable[..., Any]:
    def forward(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        values = bind_arguments(inputs, args, kwargs)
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
