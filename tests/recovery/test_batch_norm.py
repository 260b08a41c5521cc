"""BatchNorm that was folded into the layer before it."""

import pytest
import torch
from torch import nn

import onnx2torch_bridge as bridge
from tests.recovery.checks import assert_restored, exported, scrambled, trained


def network(**options):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, **options), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4, **options), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, **options)),
    )


def images(count):
    """As in real ones, neighbouring pixels are alike."""
    return torch.randn(count, 3, 8, 8).cumsum(-1) + 1


def test_it_computes_the_same_in_train_mode_and_learns():
    original, x = trained(network()), images(32)
    module = scrambled(original)
    report = bridge.load_weights(module, exported(original, (x[:1],)), x)
    assert (report.folded_norms, report.keep_in_eval) == (("1", "4", "8"), ())
    assert not report.filled, "each convolution has a BatchNorm folded in"
    other = torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(module(other), original(other))
    torch.testing.assert_close(module.train()(x), original(x), rtol=1e-4, atol=1e-4)

    optimizer, losses = torch.optim.Adam(module.parameters(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((module(x) - original(x).detach() - 0.5).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("affine", "is_noise", "kept"),
    [(True, False, ("8",)), (False, False, ("1", "4", "8")), (True, True, ("1", "4", "8"))],
)
def test_the_report_names_the_layers_to_keep_in_eval(affine, is_noise, kept):
    original = trained(network(affine=affine))
    x = torch.rand(2, 3, 8, 8) if is_noise else images(2)
    module = scrambled(original)
    report = bridge.load_weights(module, exported(original, (x,)), x)
    assert report.keep_in_eval == kept
    assert f"of real data:\n    {', '.join(kept)}" in str(report)
    module.train()
    for name in kept:
        module.get_submodule(name).eval()
    torch.testing.assert_close(module(x), original(x), rtol=1e-4, atol=1e-4)


def test_one_that_was_folded_into_a_linear():
    original = trained(nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4)))
    module, x = scrambled(original), torch.randn(20, 4)
    file = exported(nn.utils.fuse_linear_bn_eval(*original), (x,))
    assert bridge.load_weights(module, file, x).folded_norms == ("1",)
    torch.testing.assert_close(module.train()(x), original(x), rtol=1e-4, atol=1e-4)


def test_one_that_was_not_folded_gets_its_own_statistics():
    original, x = trained(network()), torch.randn(2, 3, 8, 8)
    module = scrambled(original)
    report = bridge.load_weights(module, exported(original, (x,), do_constant_folding=False), x)
    assert_restored(module, original, report)
    assert not report.derived
    assert "4.running_var" in report.filled
