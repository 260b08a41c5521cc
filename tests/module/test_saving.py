"""Copies and saved files. Run as a module, this writes the fixtures of the current format."""

import copy
import io
import pickle
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.module import saving
from tests.helpers import floats, node_model, run_onnxruntime
from tests.ops.structure_cases import parsed

SAVED = Path(__file__).parents[1] / "saved"
"""A folder for each format. Users hold files like these, so they are never written again."""
FORMATS = sorted(int(folder.name.removeprefix("format-")) for folder in SAVED.glob("format-*"))

MODEL = parsed("""g (float[n, 2] x, bool flag) => (float[n, 2] y, float[?] ones, float[n, 2] noise)
<float[2, 2] w = {0.5, -1, 0.25, 2}, float[2] b = {1, -1}, float[2] gain = {3, 4},
 float share = {0.7}, int64 trips = {2}> {
    h = Gemm<transB = 1>(x, w, b)
    y = If(flag) <
        then_branch = a () => (float[n, 2] p) {
            p = Loop(trips, "", h) <body = step (int64 i, bool go, float[n, 2] s)
                                            => (bool again, float[n, 2] next) {
                again = Identity(go) next = Mul(s, gain)
            }>
        },
        else_branch = c () => (float[n, 2] q) { q = LeakyRelu<alpha = 0.25>(h) }>
    rows = Shape<end = 1>(x) size = Cast<to = 1>(rows) part = Mul(size, share)
    count = Cast<to = 7>(part)
    ones = ConstantOfShape<value = float[1] {1}>(count)
    noise = RandomUniformLike<seed = 5.0>(x)
}""")
X = torch.from_numpy(floats(10, 2))


def used():
    """Its random operator has drawn once."""
    module = bridge.convert(MODEL)
    module(X, torch.tensor(True))
    return module


def through_file(module, **options):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


def assert_is_the_used_model(module):
    original = used()
    assert isinstance(module, bridge.ConvertedModule)
    assert module.signature == original.signature
    assert module.onnx_info == original.onnx_info
    exported = bridge.export(module)
    for flag in (torch.tensor(True), torch.tensor(False)):
        results = module(X, flag)
        assert torch.equal(results[2], original(X, flag)[2])
        for model in (MODEL, exported):
            expected = run_onnxruntime(model, {"x": X.numpy(), "flag": flag.numpy()})
            torch.testing.assert_close(results[:2], tuple(map(torch.from_numpy, expected[:2])))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_file])
def test_a_copy_is_the_same_model(duplicate):
    assert_is_the_used_model(duplicate(used()))


@pytest.mark.parametrize("version", FORMATS)
def test_opens_a_module_saved_in_format(version):
    assert_is_the_used_model(torch.load(SAVED / f"format-{version}/module.pt", weights_only=False))


@pytest.mark.parametrize("version", FORMATS)
def test_loads_a_state_dict_saved_in_format(version):
    module = used()
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.load_state_dict(torch.load(SAVED / f"format-{version}/state_dict.pt"), strict=True)
    assert_is_the_used_model(module)


def test_a_file_names_one_function_of_ours():
    file = io.BytesIO()
    torch.save(used(), file)
    content = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {name for code, name, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert {name for name in names if "bridge" in name} == {
        "onnx2torch_bridge.lowering.saving restore"
    }


def test_refuses_a_newer_format(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(saving, "FORMAT_VERSION", saving.FORMAT_VERSION + 1)
        content = pickle.dumps(used())
    with pytest.raises(bridge.BridgeError, match="Upgrade onnx2torch_bridge"):
        pickle.loads(content)


def test_the_first_release_s_optimized_copy_says_to_optimize_again():
    with pytest.raises(bridge.BridgeError, match="optimize again"):
        torch.load(SAVED / "optimized-0.1.0.pt", weights_only=False)


def test_keeps_a_cast_and_follows_map_location():
    module = through_file(used().double())
    assert {y.dtype for y in module(X.double(), torch.tensor(True))} == {torch.float64}
    assert module.signature.outputs["y"].dtype == "float64"
    model = parsed("g (int64[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")
    assert through_file(bridge.convert(model), map_location="meta").cast.anchor.is_meta


def doubled(module, inputs, output):
    return output * 2


def test_keeps_what_was_done_to_an_operator():
    module = bridge.convert(node_model("ThresholdedRelu", [floats(2)])[0]).train()
    (operator,) = module.children()
    operator.alpha, operator.note = 0.5, "mine"
    operator.register_buffer("seen", torch.ones(1))
    operator.register_forward_hook(doubled)
    other = through_file(module)
    assert other(torch.tensor([0.25, 0.75])).tolist() == [0, 1.5]
    (operator,) = other.children()
    assert (operator.note, operator.training, [*operator.state_dict()]) == ("mine", True, ["seen"])


if __name__ == "__main__":
    folder = SAVED / f"format-{saving.FORMAT_VERSION}"
    folder.mkdir(parents=True)
    torch.save(used(), folder / "module.pt")
    torch.save(used().state_dict(), folder / "state_dict.pt")
