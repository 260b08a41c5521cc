"""Models that torchao quantised become QDQ files."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import ExportError
from tests.helpers import assert_same, floats, run_onnxruntime


def network():
    torch.manual_seed(0)
    convolution = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return nn.Sequential(*convolution, nn.Flatten(), nn.Linear(16, 5), nn.Dropout())


def captured(module):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(module, (torch.randn(2, 3, 4, 4),), dynamic_shapes=shapes).module()


@pytest.mark.parametrize(
    "options",
    [
        {"reduce_range": True},
        pytest.param({"is_qat": True}, marks=pytest.mark.exhaustive),
        pytest.param({"is_dynamic": True}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_pt2e(options):
    is_qat = "is_qat" in options
    config = x86.get_default_x86_inductor_quantization_config(**options)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepare = prepare_qat_pt2e if is_qat else prepare_pt2e
    prepared = prepare(captured(network().train(is_qat)), quantizer)
    prepared(torch.randn(16, 3, 4, 4))
    quantised = move_exported_model_to_eval(convert_pt2e(prepared))
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    exported = bridge.export(quantised, args=torch.randn(2, 3, 4, 4), check=True, **names)
    made_by = {name: node.op_type for node in exported.graph.node for name in node.output}
    layers = [node for node in exported.graph.node if node.op_type in ("Conv", "Gemm")]
    assert len(layers) == 2
    assert {made_by[name] for node in layers for name in node.input[:2]} == {"DequantizeLinear"}
    x = floats(5, 3, 4, 4) * 4  # Beyond the range that was observed.
    assert_same(run_onnxruntime(exported, {"x": x}), [quantised(torch.tensor(x)).detach().numpy()])
    with pytest.raises(NotImplementedError):
        quantised.train()


def test_a_graph_that_was_captured_in_training_mode_is_refused():
    with pytest.raises(ExportError, match="move_exported_model_to_eval"):
        bridge.export(captured(network().train()), args=torch.randn(2, 3, 4, 4))
