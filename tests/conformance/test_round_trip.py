"""The standard's node cases, converted, exported, checked and converted again."""

import onnx
import pytest

import onnx2torch_bridge as bridge
from onnx2torch_bridge.backend import BridgeBackend
from tests.conformance.suite import cases, parameters
from tests.helpers import passes_checker


class RoundTrip(BridgeBackend):
    @classmethod
    def prepare(cls, model, device="CPU", **kwargs):
        exported = bridge.export(bridge.convert(model))
        if passes_checker(model):
            onnx.checker.check_model(exported, full_check=True)
        for side in ("input", "output"):
            names = [[value.name for value in getattr(m.graph, side)] for m in (model, exported)]
            weights = {tensor.name for tensor in model.graph.initializer}
            assert [name for name in names[0] if name not in weights or side == "output"] == names[
                1
            ]
        return super().prepare(exported, device)


CASES = cases(RoundTrip, "OnnxBackendNodeModelTest")


@pytest.mark.parametrize("name", parameters(CASES))
def test_round_trip(name):
    CASES[name]()
