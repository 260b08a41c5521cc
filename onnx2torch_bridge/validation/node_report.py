"""What the comparison node by node found."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ..atomic import drafting_folder
from ..errors import InputError, node_label, printable
from ..reading.value_types import TensorType
from .data_sets import write_data_set
from .text import error_text, finite_or_none, type_text

_SPREAD = 10
"""How many times apart two runs' errors may be, where rounding alone decides them."""
_MOST_ROWS = 10
_LONGEST_ATTRIBUTE = 80


@dataclass(frozen=True)
class NodeCheck:
    """Errors are the largest in any of the node's outputs, as a fraction of that output's peak."""

    name: str
    domain: str
    op_type: str
    outputs: tuple[str, ...]
    isolated: float | None
    """On onnxruntime's inputs to the node. None for a random node."""
    accumulated: float | None
    """On our own. None also once a shape has differed, since values then no longer correspond."""
    problem: str | None
    """What is wrong with the node itself."""
    drifts: bool
    """Whether the accumulated error is beyond the tolerance."""

    def __str__(self) -> str:
        return node_label(self.name, self.op_type, self.outputs[0])


@dataclass(frozen=True)
class NodeCase:
    """A node as a model of its own, with onnxruntime's inputs and outputs."""

    model: onnx.ModelProto
    inputs: dict[str, Any]
    outputs: dict[str, Any]

    def facts(self) -> dict[str, Any]:
        graph = self.model.graph
        node = graph.node[-1]
        types = {name: type_text(value) for name, value in self.inputs.items()}
        tensors = {each.output[0]: each.attribute[0].t for each in graph.node[:-1]}
        for name, tensor in (*tensors.items(), *((t.name, t) for t in graph.initializer)):
            kind = TensorType(tensor.data_type, tuple(tensor.dims))
            types[name] = f"{kind}, constant" if tensor.data_type else "constant"
        opsets = {each.domain: each.version for each in self.model.opset_import}
        return {
            "opset": opsets.get(node.domain),
            "attributes": {each.name: _attribute_text(each) for each in node.attribute},
            "inputs": {name: types[name] for name in (*node.input, *self.inputs) if name},
            "outputs": {name: type_text(value) for name, value in self.outputs.items()},
        }


def _attribute_text(given: onnx.AttributeProto) -> str:
    text = str(helper.printable_attribute(given)).removeprefix(f"{given.name} = ")
    if given.type == given.FLOAT:
        text = str(np.float32(given.f))  # 0.2, and not 0.200000002980232.
    return text if len(text) <= _LONGEST_ATTRIBUTE else f"{text[:_LONGEST_ATTRIBUTE]}..."


@dataclass(frozen=True)
class NodeReport:
    checks: tuple[NodeCheck, ...]
    """In the graph's order. An If or a Loop is one node, and Constant nodes are left out."""
    case: NodeCase | None = field(default=None, repr=False)
    """The first faulty node."""

    HEADINGS = ("Node", "Operator", "Isolated", "Accumulated", "Result")

    @property
    def faults(self) -> list[NodeCheck]:
        return [check for check in self.checks if check.problem]

    @property
    def first_fault(self) -> NodeCheck | None:
        return next(iter(self.faults), None)

    @property
    def first_drift(self) -> NodeCheck | None:
        return next((check for check in self.checks if check.drifts), None)

    @property
    def largest_isolated(self) -> float:
        return max((check.isolated or 0.0 for check in self.checks), default=0.0)

    def explains(self, output: str, error: float) -> bool:
        """Whether rounding that accumulates over right nodes comes near this error in an output."""
        last = next((check for check in self.checks if output in check.outputs), None)
        if last is None or self.faults or self.first_drift is None:
            return False
        return last.accumulated is None or min(error, 1) <= _SPREAD * last.accumulated

    def save_fault(self, folder: str | os.PathLike[str]) -> None:
        """Writes the first faulty node as a new folder that `verify` reads."""
        if self.case is None:
            raise InputError("No node is faulty, so there is none to save.")
        with drafting_folder(Path(folder)) as draft:
            (draft / "model.onnx").write_bytes(self.case.model.SerializeToString())
            write_data_set(draft / "test_data_set_0", self.case.inputs, self.case.outputs)

    def rows(self, *, everything: bool = False) -> list[list[str]]:
        """By default the first faults, the first drift, and else the largest isolated errors."""
        worst = sorted(self.checks, key=lambda check: -(check.isolated or 0))
        shown = {*map(id, [*(self.faults[:_MOST_ROWS] or worst[:3]), self.first_drift])}
        return [
            [
                printable(check.name or check.outputs[0]),
                printable(check.op_type),
                error_text(check.isolated),
                error_text(check.accumulated),
                _result(check),
            ]
            for check in self.checks
            if everything or id(check) in shown
        ]

    def details(self) -> list[str]:
        """Lines about the first faulty node."""
        if self.case is None or (fault := self.first_fault) is None:
            return []
        facts = self.case.facts()
        opset = facts["opset"]
        where = "whose domain is not imported" if opset is None else f"at opset {opset}"
        return [
            f"The first to diverge is {fault}, {where}: {fault.problem}",
            *(f"  attribute  {name} = {text}" for name, text in facts["attributes"].items()),
            *(f"  input      {name}: {text}" for name, text in facts["inputs"].items()),
            *(f"  output     {name}: {text}" for name, text in facts["outputs"].items()),
        ]

    def to_dict(self) -> dict[str, Any]:
        def plain(check: NodeCheck | None) -> dict[str, Any] | None:
            errors = ("isolated", "accumulated")
            if check is None:
                return None
            return vars(check) | {each: finite_or_none(getattr(check, each)) for each in errors}

        fault = plain(self.first_fault)
        return {
            "first_fault": fault and self.case and fault | self.case.facts(),
            "first_drift": plain(self.first_drift),
            "checks": list(map(plain, self.checks)),
        }


def _result(check: NodeCheck) -> str:
    if check.problem:
        return "FAULTY"
    if check.isolated is None:
        return "not checked: random"
    return "drifts" if check.drifts else "ok"
