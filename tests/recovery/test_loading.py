"""The proof, the report, and what a failure leaves behind."""

import copy
import random

import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from onnx2torch_bridge.errors import InputError
from onnx2torch_bridge.recovery.errors import RecoveryError
from tests.recovery.checks import Net, assert_restored, exported, nameless, scrambled, trained


def dense():
    return nn.Linear(6, 6)


def stack(**changed):
    layers = {"a": dense(), "act": nn.GELU(), "b": dense(), "norm": nn.LayerNorm(6), "c": dense()}
    module = nn.Sequential()
    for name, layer in (layers | changed).items():
        module.add_module(name, layer)
    return module


@pytest.fixture
def x():
    return torch.randn(4, 6)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("act", nn.ReLU()),
        ("norm", nn.LayerNorm(6, eps=0.1)),
        ("b", nn.Linear(6, 6, bias=False)),
        ("c", nn.Linear(6, 3)),
        ("end", nn.Tanh()),
    ],
)
def test_the_first_layer_that_differs_is_named(name, layer, x):
    file = exported(trained(stack()), (x,))
    with pytest.raises(RecoveryError, match=f"first layer that differs is '{name}'") as caught:
        bridge.load_weights(stack(**{name: layer}), file, x)
    assert caught.value.layer == name


def restless(module, x):
    module.calls += 1
    module.log.append(random.random())
    module.steps += 1
    return module.layers(x.add_(torch.rand(1) * 0))


@pytest.mark.parametrize("fails", [True, False])
def test_nothing_but_the_values_changes_and_those_only_on_success(fails, x):
    file = exported(trained(stack()), (x,))
    module = Net(restless, layers=stack(act=nn.ReLU()) if fails else stack(), calls=0, log=[])
    module.register_buffer("steps", torch.tensor(0), persistent=False)
    module.layers.b.eval().requires_grad_(False)
    module.layers.a.weight.grad = gradient = torch.ones(6, 6)
    before, parameters = copy.deepcopy(module), list(module.parameters())
    states = torch.get_rng_state(), random.getstate()
    if fails:
        with pytest.raises(RecoveryError, match="The module is as it was"):
            bridge.load_weights(module, file, x)
    else:
        bridge.load_weights(module, file, x)
    assert all(map(torch.equal, module.parameters(), before.parameters())) == fails
    assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in before.parameters()]
    assert (module.calls, module.log, module.steps) == (0, [], 0)
    assert module.layers.a.weight.grad is gradient
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in module.modules())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


HIDDEN = {
    "behind a ReLU": lambda m, x: m.a(x) + (m.extra(x) - 100).relu(),
    "behind a mask": lambda m, x: m.a(x) + m.extra(x) * (x > 50),
    "a scale of zeros": lambda m, x: m.a(x) + (x - 100).relu() * m.extra.bias,
    "of another shape": lambda m, x: m.a(x) + (x - 100).relu()[:, :2] @ m.extra.weight[:2],
    "in a branch": lambda m, x: m.extra(x) if x.max() > 50 else m.a(x),
    "written into a tensor": lambda m, x: m.a(x) + copied_into_zeros(m.extra.bias) * (x > 50),
}


def copied_into_zeros(values):
    zeros = torch.zeros(6)
    zeros[:3] = values[:3]
    return zeros


@pytest.mark.parametrize("case", HIDDEN)
def test_a_parameter_that_args_hides_is_not_proven(case, x):
    file = nameless(exported(nn.Sequential(dense()), (x,)))
    module = Net(HIDDEN[case], a=dense(), extra=dense())
    before = module.a.weight.clone()
    with pytest.raises(RecoveryError, match=r"extra\."):
        bridge.load_weights(module, file, x)
    assert torch.equal(module.a.weight, before)
    with pytest.warns(UserWarning, match=r"extra\."):
        report = bridge.load_weights(module, file, x, strict=False)
    assert sorted(report.filled) == ["a.bias", "a.weight"]


def test_zeros_as_args_prove_no_less():
    zeros = torch.zeros(1, 6)
    original = nn.Sequential(nn.Linear(6, 6, bias=False), nn.ReLU(), nn.Linear(6, 6, bias=False))
    module, file = scrambled(original), nameless(exported(original, (zeros,)))
    assert_restored(module, original, bridge.load_weights(module, file, zeros))
    module[1] = nn.Tanh()
    with pytest.raises(RecoveryError, match="differs is '1'"):
        bridge.load_weights(module, file, zeros)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.extra, self.a, self.b, self.unused = dense(), dense(), dense(), nn.Linear(2, 2)

    def forward(self, left, unread=None, right=None, everything=False):
        extra = self.extra(left) if everything else None
        main = self.a(left) * self.b(right)
        return {"extra": extra, "loss": None, "main": [main]} if everything else main


@pytest.mark.parametrize("names", [["left", "right"], ["input_0", "input_1"]])
def test_keywords_and_more_outputs_than_the_file_has(names, x):
    original, module = Keywords(), Keywords()
    wrapper = Net(lambda m, left, right: m.inner(left, right=right), inner=original)
    file = exported(wrapper, (x, -x), input_names=names)
    before = copy.deepcopy(module.extra)
    args = {"everything": True, "right": -x, "unread": torch.arange(3), "left": x}
    report = bridge.load_weights(module, file, args)
    assert_restored(module, original, report, left=("extra", "unused"))
    assert all(map(torch.equal, module.extra.parameters(), before.parameters()))
    assert str(report).splitlines()[0] == "4 filled, 4 left."
    assert str(report).splitlines()[2:] == [
        "Left (2): it bears only on outputs that the file lacks",
        "    extra.weight, extra.bias",
        "Left (2): not used on args, and so not checked",
        "    unused.weight, unused.bias",
    ]


@pytest.mark.parametrize(
    ("in_file", "in_module"),
    [
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float64),
    ],
)
def test_the_module_keeps_its_precision(in_file, in_module, x):
    original = trained(stack()).to(in_file)
    module = stack().to(in_module)
    report = bridge.load_weights(module, exported(original, (x.to(in_file),)), x.to(in_module))
    assert_restored(module, original.to(in_module), report)


@pytest.mark.exhaustive
def test_a_compiled_or_scripted_module(x):
    original = trained(stack())
    file = exported(original, (x,))
    for wrap in (torch.jit.script, torch.compile):
        module = stack()
        bridge.load_weights(wrap(module), file, x)
        assert all(map(torch.equal, module.parameters(), original.parameters()))


@pytest.mark.parametrize(
    ("build", "args", "message"),
    [
        (lambda: stack().state_dict(), torch.ones(4, 6), "fills a torch.nn.Module"),
        (lambda: stack().to("meta"), torch.ones(4, 6), "meta device"),
        (lambda: nn.LazyLinear(6), torch.ones(4, 6), "no shape yet"),
        (stack, None, "no tensor"),
        (stack, {"y": torch.ones(4, 6)}, "does not fit the module's forward"),
        (stack, torch.ones(4, 5), r"must be float32\[4, 6\]"),
    ],
)
def test_bad_calls_are_refused(build, args, message, x):
    with pytest.raises(InputError, match=message):
        bridge.load_weights(build(), exported(stack(), (x,)), args)
