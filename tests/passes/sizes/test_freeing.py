"""Models that were exported at one size run at others as their classes do, or are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError, NodeError, UnsupportedError
from tests.helpers import assert_same, floats, node_model, run_onnxruntime
from tests.passes.sizes import models
from tests.passes.sizes.models import Net

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE, TEXT = {0: "batch", 2: "height", 3: "width"}, {0: "batch", 1: "length"}
both_exporters = pytest.mark.parametrize(
    "dynamo", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["script", "dynamo"]
)


def exported(net, args, folder, dynamo=False):
    names = ["x", "mask"][: len(args)]
    torch.onnx.export(net.eval(), args, folder / "in.onnx", dynamo=dynamo, input_names=names)
    return folder / "in.onnx"


def assert_follows(net, path, axes, args):
    feeds = {name: x.numpy() for name, x in zip(("x", "mask"), args, strict=False)}
    module = bridge.convert(path, dynamic_axes=dict.fromkeys(feeds, axes))
    assert list(module.state_dict()) == list(bridge.convert(path).state_dict())
    args = [x.requires_grad_(x.is_floating_point()) for x in args]
    actual, expected = module(*args), net(*args)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    if args[0].requires_grad:
        gradients = [torch.autograd.grad(y.square().sum(), args[0]) for y in (actual, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    bridge.export(module, path.with_name("out.onnx"))
    assert_same(run_onnxruntime(path.with_name("out.onnx"), feeds), [expected.detach().numpy()])


@both_exporters
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "build",
    [
        models.classifier,
        models.pyramid,
        models.merged_levels,
        models.vision_transformer,
        models.detector_head,
        models.grid_head,
    ],
)
def test_images_of_other_sizes(build, batch, dynamo, tmp_path):
    torch.manual_seed(0)
    path = exported(net := build(), (torch.rand(batch, 3, 16, 16),), tmp_path, dynamo)
    assert_follows(net, path, IMAGE, [torch.rand(3, 3, 21, 36)])


@both_exporters
@pytest.mark.parametrize("batch", [1, 2])
def test_an_lstm_at_another_length(batch, dynamo, tmp_path):
    torch.manual_seed(0)
    path = exported(net := models.tagger(), (torch.rand(batch, 7, 5),), tmp_path, dynamo)
    assert_follows(net, path, TEXT, [torch.rand(3, 11, 5)])


@pytest.mark.exhaustive
@both_exporters
@pytest.mark.parametrize(("batch", "attention"), [(1, "sdpa"), (2, "eager")])
def test_bert_at_another_length(batch, attention, dynamo, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, attn_implementation=attention, **sizes
    )
    torch.manual_seed(0)
    net = Net(
        lambda net, x, mask: net.bert(x, mask).last_hidden_state,
        bert=transformers.BertModel(config),
    )
    ones = torch.ones(batch, 12, dtype=torch.int64)
    path = exported(net, (ones * 3, ones), tmp_path, dynamo)
    assert_follows(net, path, TEXT, [torch.randint(50, (3, 21)), (torch.rand(3, 21) > 0.3).long()])


def test_positions_that_count_go_on_to_the_end_of_their_table(tmp_path):
    net = Net(
        lambda net, x: x + net.table(torch.arange(x.shape[1])[None]), table=nn.Embedding(9, 4)
    )
    path = exported(net, (torch.rand(1, 6, 4),), tmp_path)
    assert_follows(net, path, TEXT, [torch.rand(2, 9, 4)])
    with pytest.raises(NodeError, match="Gather"):
        bridge.convert(path, dynamic_axes={"x": TEXT})(torch.rand(2, 10, 4))


BAKED = {
    r"'position' of shape \[1, 3, 16, 16\]": lambda: Net(
        lambda net, x: x + net.position, position=nn.Parameter(torch.zeros(1, 3, 16, 16))
    ),
    r"'fc.weight' of shape \[2, 768\]": lambda: Net(
        lambda net, x: net.fc(x.view(-1, 768)), fc=nn.Linear(768, 2)
    ),
    r"of shape \[1, 2, 80\]": lambda: models.detector_head(anchors=True),
    r"of shape \[16, 16\]": lambda: Net(
        lambda net, x: x * net.mask, mask=torch.ones(16, 16).tril()
    ),
}


@pytest.mark.parametrize("named", BAKED)
def test_a_size_that_is_baked_into_a_table_is_named(named, tmp_path):
    path = exported(BAKED[named](), (torch.rand(1, 3, 16, 16),), tmp_path)
    with pytest.raises(UnsupportedError, match=f"Cannot free .*'width'.*{named}"):
        bridge.convert(path, dynamic_axes={"x": IMAGE})


AMBIGUOUS = {
    "a resize": lambda x: F.interpolate(x, size=(32, 32)),
    "a resize to the same size": lambda x: F.interpolate(x, size=(16, 16)),
    "the last row": lambda x: x[:, :, 15],
    "half": lambda x: x[..., :8],
    "a quarter": lambda x: x[..., 4:],
    "a mean": lambda x: x.sum((2, 3)) / 256,
    "an adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 4),
    "a pool over everything": lambda x: F.avg_pool2d(x, 16),
    "windows": lambda x: x.reshape(1, 3, 4, 4, 16).amax(2),
    "another order": lambda x: (
        x.mean((1, 3))[..., None].expand(1, 16, 32).contiguous().view(1, 32, 16)
    ),
    "a repeat": lambda x: x.mean(3, keepdim=True).repeat(1, 1, 1, 16),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_number_that_may_stem_from_the_size_is_refused(name, tmp_path):
    path = exported(Net(lambda _, x: AMBIGUOUS[name](x)), (torch.rand(1, 3, 16, 16),), tmp_path)
    with pytest.raises(UnsupportedError, match="the file does not say"):
        bridge.convert(path, dynamic_axes={"x": IMAGE})
    x = torch.rand(2, 3, 16, 16)
    expected = torch.cat([AMBIGUOUS[name](row[None]) for row in x])
    torch.testing.assert_close(bridge.convert(path, dynamic_batch=True)(x), expected)


def test_the_signature_has_the_names():
    model, _ = node_model("Flatten", [floats(1, 3, 4)])
    module = bridge.convert(model, dynamic_axes={"in0": {-1: "width"}}, dynamic_batch=True)
    assert module.signature.inputs["in0"].shape == ("batch", 3, "width")
    assert module.signature.outputs["out0"].shape == ("batch", None)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"nobody": {0: "n"}}, "nobody"),
        ({"in0": {3: "n"}}, "some of the 3 axes"),
        ({"in0": [0]}, "some of the 3 axes"),
        ({"in0": {1: "n", 2: "n"}}, "sizes of 3 and 4"),
        (["in0"], "takes a dict"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(InputError, match=message):
        bridge.convert(node_model("Relu", [floats(1, 3, 4)])[0], dynamic_axes=axes)


def test_a_row_that_every_sample_gathers_from(tmp_path):
    class Types(nn.Module):
        def forward(self, x):
            table = torch.arange(9.0)[None] ** 2
            return table.expand(int(x.shape[0]), -1).gather(1, (x > 0).long().cumsum(1)) * x

    path = exported(Types(), (torch.randn(1, 7),), tmp_path)
    assert_follows(Types(), path, {0: "batch"}, [torch.randn(3, 7)])
