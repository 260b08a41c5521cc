"""Layers stand where they stood in the original, whatever their weights are called."""

import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from tests.recovery.checks import Net, exported, trained


def test_a_tied_layer_stays_in_its_block():
    shared, embed = nn.Embedding(9, 4), nn.Embedding(9, 4)
    embed.weight = shared.weight
    encoder = Net(lambda m, ids: m.fc(m.embed(ids)).tanh(), embed=embed, fc=nn.Linear(4, 4))
    original = Net(lambda m, ids: m.encoder(ids).sin(), shared=shared, encoder=encoder)
    ids = torch.tensor([[1, 2, 8]])
    model = bridge.convert(exported(original, (ids,)))
    torch.testing.assert_close(model.encoder(ids), original.encoder(ids))
    assert model.state_dict().keys() <= original.state_dict().keys()


@pytest.mark.parametrize("dynamo", [False, True])
def test_names_with_a_hyphen(dynamo):
    block = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.ReLU())
    original, x = nn.Sequential(), torch.randn(1, 2, 4, 4)
    original.add_module("block1-0", block)
    model = bridge.convert(exported(trained(original), (x,), dynamo=dynamo))
    assert type(model.block1_0[0]) is nn.Conv2d
    torch.testing.assert_close(model.block1_0(x), block(x))


def test_a_by_product_follows_the_main_result():
    def first(m, x):
        bias = m.table(torch.arange(x.shape[0]))
        return (x + bias).tanh(), bias

    def whole(m, x):
        y, bias = m.first(x)
        return y * bias

    original, x = Net(whole, first=Net(first, table=nn.Embedding(9, 4))), torch.randn(3, 4)
    file = exported(original, (x,), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    torch.testing.assert_close(bridge.convert(file).first(x), original.first(x))
