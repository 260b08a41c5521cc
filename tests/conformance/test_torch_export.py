"""The standard's node cases through torch.export."""

import tomllib
from pathlib import Path

import onnx
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.backend import BridgeBackend, BridgeRep
from onnx2torch_bridge.module.origin import INPUT, ORIGIN
from onnx2torch_bridge.ops.host import ToHost
from tests.conformance.suite import EXPECTED_FAILURES, cases

_GROUPS = tomllib.loads((Path(__file__).parent / "export_exceptions.toml").read_text())
EXCEPTIONS = {name: group["why"] for group in _GROUPS["exceptions"] for name in group["cases"]}


def sizes_among_inputs(module):
    """The inputs that serve as sizes or axes. Cases feed them in, where real files store them."""
    found = set()
    for node in reversed(module.graph.nodes):
        is_read = node.op == "call_module" and isinstance(module.get_submodule(node.target), ToHost)
        if node in found or (is_read and node.meta[ORIGIN].op_type not in ("If", "Loop")):
            found.update(node.all_input_nodes)
    return {node.meta[INPUT][0] for node in found if node.op == "placeholder"}


class Exported(BridgeBackend):
    def __init__(self, model):
        self.model = model

    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        return cls(model)

    def run(self, inputs):
        module = bridge.convert(self.model)
        feeds = dict(zip(module.signature.inputs, inputs, strict=True))
        if stored := sizes_among_inputs(module):
            model = onnx.ModelProto.FromString(self.model.SerializeToString())
            for name in stored:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
                model.graph.input.remove(next(v for v in model.graph.input if v.name == name))
            module = bridge.convert(model)
        prepared = BridgeRep(module, torch.device("cpu"))
        prepared.module = lambda *args: torch.export.export(module, args).module()(*args)
        return prepared.run(feeds)


CASES = cases(Exported, "OnnxBackendNodeModelTest")


def parameter(name):
    # Expanded cases are long chains of operators that have cases of their own.
    marks = [pytest.mark.exhaustive] if "_expanded" in name else []
    if reason := EXCEPTIONS.get(name) or EXPECTED_FAILURES.get(name):
        marks.append(pytest.mark.xfail(reason=reason))
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", list(map(parameter, CASES)))
def test_case(name):
    CASES[name]()


def test_every_exception_names_a_case():
    assert not EXCEPTIONS.keys() - CASES.keys()
