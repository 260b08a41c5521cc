"""An index that is out of range is refused before a kernel can assert on it."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import onnx2torch_bridge as bridge
from model_zoo.fake_gpu import CUDA, DeviceAssertion, fake_cuda
from onnx2torch_bridge.errors import NodeError
from onnx2torch_bridge.ops.tensor.index_checks import checking_indices
from onnx2torch_bridge.runtime.errors import InvalidArgument
from onnx2torch_bridge.runtime.loading import load
from onnx2torch_bridge.runtime.options import SessionOptions
from tests.helpers import floats, ints, node_model
from tests.ops.structure_cases import parsed

TABLE = floats(4, 4)
CASES = {
    "embedding": ("Gather", [TABLE, ints(0, 3)], {}, {"constant": [0]}),
    "gather": ("Gather", [TABLE, ints(-4, 3)], {}, {}),
    "gather last": ("Gather", [TABLE, ints(-4, 3)], {"axis": 1}, {}),
    "elements": ("GatherElements", [TABLE, ints(-4, 3)[None]], {}, {}),
    "nd": ("GatherND", [TABLE, ints(-4, 3)[None]], {}, {}),
    "scatter": ("ScatterElements", [TABLE, ints(-4, 3)[None], floats(1, 2)], {}, {}),
    "scatter nd": ("ScatterND", [TABLE, ints(-4, 3)[None], floats(1)], {}, {}),
    "add nd": ("ScatterND", [TABLE, ints(-4, 3)[None], floats(1)], {"reduction": "add"}, {}),
    "loss": ("NegativeLogLikelihoodLoss", [TABLE[:2], ints(0, 3)], {}, {}),
    "regions": ("RoiAlign", [floats(1, 1, 4, 4), abs(floats(2, 4)), ints(0, 0)], {}, {}),
}


@contextmanager
def placed(name, gpu):
    """The module and a maker of its inputs on the device, and the CPU's answer."""
    op_type, arrays, attributes, options = CASES[name]
    model, feeds = node_model(op_type, arrays, attributes, **options)
    module, inputs = bridge.convert(model), list(map(torch.from_numpy, feeds.values()))
    expected, device = module(*inputs).detach(), CUDA if gpu == "fake" else gpu

    def shifted(by):
        return [(x if x.is_floating_point() else x + by).to(device) for x in inputs]

    with fake_cuda() if gpu == "fake" else torch.no_grad():
        yield module.requires_grad_(False).to(device), shifted, expected


@pytest.mark.parametrize("name", CASES)
def test_checking_names_the_node_on_gpu(name, gpu):
    with placed(name, gpu) as (module, shifted, expected), checking_indices():
        for by in (1, -5):
            with pytest.raises(NodeError, match="the_node"):
                module(*shifted(by))
        actual = module(*shifted(0)).cpu()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", CASES)
def test_without_checking_the_fake_device_asserts(name, fake_gpu):
    with placed(name, "fake") as (module, shifted, _), pytest.raises(DeviceAssertion):
        module(*shifted(1))


def test_subscripts_are_checked_against_their_own_axes(fake_gpu):
    with fake_cuda(), checking_indices():
        x, four = torch.ones(2, 3, 5).to(CUDA), torch.tensor([4]).to(CUDA)
        assert x[..., four].shape == (2, 3, 1)
        assert x[x[:, :, 0] > 0, four].shape == (6,)
        with pytest.raises(IndexError, match="size 3"):
            x[None, :, four]


LOOKUPS = {
    "embedding": "y = Gather(table, ids)",
    "cast": "a = Cast<to = 7>(ids) b = Transpose(a) y = Gather(table, b)",
    "columns": "a = Transpose(table) y = Gather<axis = 1>(a, ids)",
}


def session_off_the_cpu(nodes):
    text = f"""g (int32[1, n] ids) => (y)
        <float[3, 2] table = {{1, 2, 3, 4, 5, 6}}, int32 two = {{2}}> {{ {nodes} }}"""
    return load(parsed(text).SerializeToString(), SessionOptions(), torch.device("meta"))


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_session_checks_ids_while_they_are_on_the_host(name):
    session = session_off_the_cpu(LOOKUPS[name])
    assert session.run({"ids": np.array([[-3, 2]], np.int32)}, None)[0].numel() == 4
    for bad in (3, -4):
        with pytest.raises(InvalidArgument, match=f"Gather.*index {bad} is out of range"):
            session.run({"ids": np.array([[0, bad]], np.int32)}, None)


def test_a_session_does_not_judge_ids_that_the_model_changes():
    session = session_off_the_cpu("a = Div(ids, two) y = Gather(table, a)")
    assert session.run({"ids": np.array([[5]], np.int32)}, None)[0].shape == (1, 1, 2)
