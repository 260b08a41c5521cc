"""Reads what a file's exporter notes about where each initializer came from."""

import json
import re
from contextlib import suppress

import onnx_ir as ir

from ..ir_tools.editing import Constant, Role

ROLES = "onnx2torch_bridge.roles"
"""The key in a graph's metadata of our own exports: a JSON map of each initializer's Role."""

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_ENTRY = re.compile(r"^\w+: (\w+) target='([^']*)'( persistent=True)?", re.MULTILINE)


class Provenance:
    def __init__(self, graph: ir.Graph) -> None:
        entries = _ENTRY.findall(str(graph.metadata_props.get(_SIGNATURE, "")))
        self.roles = {
            name: Role.PARAMETER if kind == "PARAMETER" else Role.BUFFER if kept else Role.CONSTANT
            for kind, name, kept in entries
        }
        self.final: dict[str, Role] = {}
        with suppress(ValueError, AttributeError, RecursionError):
            ours = json.loads(graph.metadata_props.get(ROLES, "{}"))
            self.final = {name: Role(role) for name, role in ours.items()}

    def note(self, initializer: ir.Value, constant: Constant) -> None:
        if initializer.name in self.final:
            constant.given_role, constant.role_is_final = self.final[initializer.name], True
        elif initializer.name in self.roles:
            constant.given_role = self.roles[initializer.name]
        elif self.roles and (sources := initializer.metadata_props.get(_FOLDED_FROM)):
            names = re.findall(r"'([^']*)'", str(sources))
            roles = [self.roles.get(name) for name in names]
            constant.given_role = next((role for role in Role if role in roles), Role.CONSTANT)
            if roles.count(Role.PARAMETER) == 1:
                constant.original_name = names[roles.index(Role.PARAMETER)]
