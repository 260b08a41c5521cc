"""The GraphModule classes that conversion returns."""

import copy
import functools
import inspect
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.fx.graph import PythonCode

from ..errors import RUN_FAILURES, blame_node
from ..ops import dtypes
from ..ops.tracing import guarding_sizes, is_jit_tracing
from ..reading.signature import Signature
from ..reading.value_types import with_floats
from . import edits, format_1, saving
from .blocks import CHAIN_META, Block, Indexed
from .calling import Input, bind_arguments
from .casting import careful, target_dtype
from .input_checks import widened_input
from .origin import INPUT, ORIGIN, ModelInfo, Origin
from .output_shapes import trace_shapes
from .recurrent_tracing import graph_for_export, with_traceable_recurrence
from .steps import graph_of, steps_of
from .tracers import call_traced


@saving.stored_as("subgraph")
class Subgraph(fx.GraphModule):
    """A graph that is pickled as it stands, where fx would trace it again."""

    def __init__(self, root: nn.Module | None = None, graph: fx.Graph | None = None) -> None:
        super().__init__(root or nn.Module(), graph or fx.Graph(), self.public_class().__name__)

    @classmethod
    def public_class(cls) -> type[Self]:
        # fx gives every instance a class of its own, to hold its `forward`.
        return next(base for base in cls.__mro__ if "<locals>" not in base.__qualname__)

    def recompile(self) -> PythonCode:
        code = super().recompile()
        # fx's own __call__ prints generated source to stderr when a node fails.
        type(self).__call__ = nn.Module.__call__  # type: ignore[method-assign]
        type(self).forward = with_traceable_recurrence(type(self).forward, self.graph.nodes)
        return code

    def _state(self) -> dict[str, Any]:
        nodes = saving.stored_steps(steps_of(self.graph))
        return {"nodes": nodes, "attributes": saving.attributes(self)}

    def __reduce__(self) -> Any:
        return saving.reduced(self.public_class(), {}, self._state())

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = vars(self).pop(saving.SAVED_IN, saving.FORMAT_VERSION)
        vars(self).update(state["attributes"])
        graph = graph_of(saving.restored_steps(state["nodes"]))
        if version == 1:
            format_1.regroup(self, graph, reserved_names())
        else:
            self.graph = graph

    def __copy__(self) -> Self:
        other = self.public_class()()
        other.__setstate__(self._state())
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = other = self.public_class()()
        other.__setstate__(copy.deepcopy(self._state(), memo))
        return other

    def _replicate_for_data_parallel(self) -> Self:
        """As nn.Module does it. fx's replica would share the dicts that DataParallel then fills."""
        replica = object.__new__(type(self))
        vars(replica).update(vars(self), _parameters={}, _is_replica=True)
        vars(replica).update(_buffers=dict(self._buffers), _modules=dict(self._modules))
        return replica


@saving.stored_as("model")
class ConvertedModule(Subgraph, Indexed):
    """An ONNX model. Takes inputs by position or ONNX name; gives a tensor, or a tuple of them."""

    _version = saving.FORMAT_VERSION
    _format_1 = ""
    """What `format_1.py` needs to load a state_dict of that format."""
    onnx_info: ModelInfo
    _signature: Signature
    _cast_to = 0
    """The element type of all floats, once `half()` or the like has been called."""
    _mixes_precision = False
    """Whether the file is a 16-bit one, whose float32 parts stay so under `half()`."""

    @property
    def graph(self) -> fx.Graph:
        return graph_for_export(super().graph, self)

    @graph.setter
    def graph(self, graph: fx.Graph) -> None:
        fx.GraphModule.graph.fset(self, graph)  # type: ignore[attr-defined]

    @property
    def signature(self) -> Signature:
        """The inputs and outputs. The outputs' shapes follow edits."""
        typed = self._typed_signature()
        rule = functools.partial(trace_shapes, self, typed.inputs)
        return replace(edits.after_edits(self, typed), shape_rule=rule)

    @signature.setter
    def signature(self, declared: Signature) -> None:
        self._signature = replace(declared, fingerprint=edits.fingerprint(self))

    def _typed_signature(self) -> Signature:
        declared = self._signature
        inputs, optional, outputs = (
            {name: with_floats(kind, self._following) for name, kind in types.items()}
            for types in (declared.inputs, declared.optional_inputs, declared.outputs)
        )
        return replace(declared, inputs=inputs, optional_inputs=optional, outputs=outputs)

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
        return widened_input(value, dtype, () if self._mixes_precision else self.parameters())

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

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any
    ) -> None:
        version = local_metadata.get("version")
        if self._format_1 and version in (None, 1):
            keys = [key for key in state_dict if key.startswith(prefix)]
            own = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
            format_1.migrate_state_dict(self, self._format_1, own, version, reserved_names())
            state_dict.update({prefix + key: value for key, value in own.items()})
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def recompile(self) -> PythonCode:
        code = super().recompile()
        type(self).forward = _guarded(type(self).forward, self._inputs())
        return code


@functools.cache
def reserved_names() -> frozenset[str]:
    """Those that no member of a graph module may have."""
    return frozenset({*dir(ConvertedModule()), *ConvertedModule.__annotations__})


def _guarded(generated: Callable[..., Any], inputs: tuple[Input, ...]) -> Callable[..., Any]:
    def forward(self: ConvertedModule, /, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(first, fx.Proxy) or is_jit_tracing():
            return _traced(self, generated, args, kwargs)
        values = bind_arguments(inputs, args, kwargs, self._widened)
        try:
            return generated(self, *values)
        except RUN_FAILURES as error:
            if not torch.compiler.is_dynamo_compiling():  # It cannot read tracebacks.
                blame_node(error, _running_node(error))
            raise

    # torch.compile counts recompilations by code object, and must not count other models'.
    forward.__code__ = forward.__code__.replace()
    return functools.wraps(generated)(forward)


def _traced(model: ConvertedModule, generated: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # The checks on fixed sizes are then part of a jit trace too.
    with guarding_sizes() if is_jit_tracing() else nullcontext():
        values = bind_arguments(model._inputs(), args, kwargs, model._widened)
        return call_traced(model, lambda: steps_of(model.graph), generated, values)


def _running_node(error: Exception) -> Origin | None:
    """The innermost ONNX node in the traceback. Finding it costs nothing until an error comes."""
    origin = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        module, code = frame.f_locals.get("self"), frame.f_code
        meta = {}
        if isinstance(module, Block) and code is inspect.unwrap(module._run).__code__:
            step = module.step_at(line - code.co_firstlineno)
            meta = step.meta if step else {}
        elif isinstance(module, Subgraph) and code is inspect.unwrap(type(module).forward).__code__:
            index = module._lineno_map.get(line - code.co_firstlineno)
            meta = {} if index is None else list(module.graph.nodes)[index].meta
        elif isinstance(module, nn.Module):
            meta = vars(module).get(CHAIN_META, {})
        origin = meta.get(ORIGIN, origin)
    return origin
