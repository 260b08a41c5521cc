"""Reads what torch's dynamo exporter notes about where each initializer came from."""

import re

import onnx_ir as ir

from ..ir_tools.editing import Constant

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ENTRY = re.compile(r"^\w+: (\w+) target='([^']*)'", re.MULTILINE)


class Provenance:
    def __init__(self, graph: ir.Graph) -> None:
        entries = _ENTRY.findall(str(graph.metadata_props.get(_SIGNATURE, "")))
        self.is_parameter = {name: kind == "PARAMETER" for kind, name in entries}

    def note(self, initializer: ir.Value, constant: Constant) -> None:
        if not self.is_parameter:
            return
        folded = re.findall(r"'([^']*)'", str(initializer.metadata_props.get(_FOLDED_FROM, "")))
        parameters = [name for name in folded if self.is_parameter.get(name)]
        if initializer.name in self.is_parameter:
            constant.was_learned = self.is_parameter[initializer.name]
        elif folded:
            constant.was_learned = bool(parameters)
            constant.original_name = parameters[0] if len(parameters) == 1 else constant.name
