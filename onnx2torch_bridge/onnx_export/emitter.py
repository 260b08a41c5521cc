"""Appends ONNX nodes, at the newest opset, to a graph under construction."""

import copy
from collections.abc import Callable
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import nn

from ..errors import ExportError
from ..ir_tools.editing import Constant, NodeMaker, Role
from ..ir_tools.wrappers import given_inputs
from ..module.converted import ConvertedModule
from ..module.origin import Origin
from ..ops import dtypes


class NeedsTracing(ExportError):
    """The module holds something that cannot write its own ONNX."""


class Tensors:
    """One constant for each of a module's tensors, named by its path."""

    def __init__(self, root: nn.Module) -> None:
        self.following: Callable[[int], int] = int
        """What an element type has become, if the module was cast."""
        self.cast_to = 0
        """The type of all floats, if a cast has given them one."""
        self.narrowed_to = 0
        """The type of a 16-bit file's 16-bit parts, if a cast has left its float32 parts alone."""
        self._state = set(map(id, root.state_dict(keep_vars=True).values()))
        named = (*root.named_buffers(), *root.named_parameters())
        self._names = {id(tensor): name for name, tensor in named}
        self._constants: dict[int, Constant] = {}

    def within(self, model: ConvertedModule | None) -> Self:
        """The same constants, for the nodes of one converted model."""
        other = copy.copy(self)
        if model is not None:
            is_uniform = model._following(dtypes.FLOAT) == model._cast_to
            other.following, other.cast_to = model._following, model._cast_to if is_uniform else 0
            other.narrowed_to = 0 if is_uniform else model._cast_to
        return other

    def constant(self, data: Any, element_type: int | None = None) -> Constant:
        if id(data) not in self._constants:
            name = self._names.get(id(data))
            if isinstance(data, torch.Tensor):
                if type(data) not in (torch.Tensor, nn.Parameter):
                    raise NeedsTracing(f"{name!r} is a {type(data).__name__}")
                if data.is_meta:
                    raise ExportError(f"{name!r} is on the meta device, and has no values.")
            carried = element_type if element_type in dtypes.CARRIERS else None
            self._constants[id(data)] = made = Constant(data, carried, name)
            made.trainable = isinstance(data, nn.Parameter)
            if id(data) in self._state:
                made.given_role = Role.PARAMETER if made.trainable else Role.BUFFER
        return self._constants[id(data)]


class Emitter(NodeMaker):
    def __init__(self, tensors: Tensors) -> None:
        self.graph = ir.Graph([], [], nodes=[])
        self.tensors = tensors
        self.origin: Origin | None = None
        """Where the fx node being written came from; None if the user added it."""
        self.name = ""

    def _place(self, node: ir.Node) -> None:
        if node.op_type != "Loop":  # Its first two inputs must be there, if only as blanks.
            node.resize_inputs(len(given_inputs(node)))
        self.graph.append(node)
        node.name = self.name
        node.meta["op_type"] = self.origin.op_type if self.origin else node.op_type
        node.meta["marks"] = self.origin.marks if self.origin else ()

    def weight(self, tensor: torch.Tensor | None) -> Constant | None:
        return None if tensor is None else self.tensors.constant(tensor)
