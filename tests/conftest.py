import pytest
import torch

from onnx2torch_bridge.ops import registry


@pytest.fixture(autouse=True)
def _seeded_and_without_custom_operators():
    torch.manual_seed(0)
    yield
    registry.CUSTOM.clear()
