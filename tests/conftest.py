import pytest
import torch

from onnx2torch_bridge.ops import registry


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("fake", "cuda", "mps", "cpu"),
        default="fake",
        help="Run the GPU tests on fake CUDA tensors, or on a device of torch's.",
    )
    parser.addoption(
        "--exhaustive", action="store_true", help="Also run the tests that are too slow for CI."
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "exhaustive: runs only with --exhaustive")
    device = config.getoption("--device")
    if device != "fake" and not torch.get_device_module(device).is_available():
        raise pytest.UsageError(f"--device {device} needs a GPU, and torch finds none.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        slow = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


@pytest.fixture(autouse=True)
def _seeded_and_without_custom_operators():
    torch.manual_seed(0)
    yield
    registry.CUSTOM.clear()


@pytest.fixture
def gpu(request, monkeypatch):
    """The device that `--device` names. A real one computes in strict float32 meanwhile."""
    device = request.config.getoption("--device")
    if device == "fake":
        request.getfixturevalue("fake_gpu")
    elif device == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return device


@pytest.fixture
def fake_gpu():
    if not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of torch")


@pytest.fixture
def real_gpu(gpu):
    if gpu == "fake":
        pytest.skip("needs --device")
    return gpu
