"""A standard onnx.backend.base.Backend: numpy in, numpy out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx.backend.base import Backend, BackendRep, namedtupledict

from .conversion import convert
from .errors import InputError, UnsupportedError
from .ir_tools.schemas import NEWEST_OPSETS, newest_usable_opset
from .module.converted import ConvertedModule
from .ops import dtypes
from .reading.arrays import run_on_arrays
from .reading.sources import Source


class BridgeRep(BackendRep):
    def __init__(self, module: ConvertedModule, device: torch.device) -> None:
        self.module = module
        self.device = device
        self._signature = module.signature
        self._results = namedtupledict("Outputs", self._signature.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes one array, a list in the graph's order, or a dict by name."""
        return self._results(*run_on_arrays(self.module, self._signature, inputs, self.device))


class BridgeBackend(Backend):
    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **kwargs: Any) -> BridgeRep:
        if not cls.supports_device(device):
            raise UnsupportedError(f"The device {device!r} is not available; use 'CPU'.")
        target = torch.device(device.lower())
        return BridgeRep(convert(model, device=target), target)

    @classmethod
    def run_model(
        cls, model: Source, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The node is read at the newest opset, or at `opset_version` if that is given."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise InputError(f"The node has {len(names)} inputs, but got {len(values)}.")
            inputs = dict(zip(names, values, strict=True))
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = newest_usable_opset()
        opsets = {node.domain: 1, **NEWEST_OPSETS, "": newest}
        opsets[node.domain] = kwargs.get("opset_version", opsets[node.domain])
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=imports), inputs, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.upper().partition(":")
        if kind == "CUDA" and (index.isdigit() or not index):
            return int(index or 0) < torch.cuda.device_count()
        return kind == "CPU" and index in ("", "0")


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        if not value:
            return onnx.helper.make_sequence_type_proto(onnx.TypeProto())
        kind = _type_of(value[0]).tensor_type.elem_type
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(kind, None))
    array = np.asarray(value)
    kind = dtypes.STRING if array.dtype.kind in "OSU" else ir.DataType.from_numpy(array.dtype)
    return onnx.helper.make_tensor_type_proto(kind, array.shape)


prepare = BridgeBackend.prepare
run_model = BridgeBackend.run_model
run_node = BridgeBackend.run_node
supports_device = BridgeBackend.supports_device
is_compatible = BridgeBackend.is_compatible
