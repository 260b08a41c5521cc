"""What a generated package keeps of a module, and what it refuses."""

import ast
import inspect
import operator
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations
from torch.overrides import TorchFunctionMode

import onnx2torch_bridge as bridge
from onnx2torch_bridge import to_source
from onnx2torch_bridge.codegen import support as runtime
from onnx2torch_bridge.codegen import vendoring as shipping
from onnx2torch_bridge.errors import ExportError
from onnx2torch_bridge.module import input_checks
from onnx2torch_bridge.ops import registry
from onnx2torch_bridge.ops.base import Op
from tests.codegen import custom_layers
from tests.codegen.support import assert_clean_under_ruff, assert_identical, imported, written
from tests.codegen.test_snapshots import blocks, sizes
from tests.helpers import floats, make_model, node_model
from tests.reading.test_untidy_files import NAMES, clean

X = torch.from_numpy(floats(2, 4))
HOSTILE = [
    *NAMES,
    *('"""\nraise SystemExit\n"""', "'''\\", "\\N{DASH}\r\x00\x1b[2J\u202e", "# noqa\nexit()"),
    *("ops", "nn", "Model", "load", "END", "Tensor", "x", "O", "_", "layer", "super", "__x"),
]


def check(module, folder, *inputs):
    model = written(module, folder)
    assert_identical(model(*inputs), module(*inputs))
    state = module.state_dict()
    assert_identical([model.state_dict()[name].data for name in state], list(state.values()))
    assert model.state_dict().keys() == state.keys()
    for name in dict(module.named_modules()).keys() ^ dict(model.named_modules()).keys():
        assert isinstance(module.get_submodule(name), Op)
    return model


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_text_from_the_file_stays_text(tmp_path):
    x = torch.from_numpy(floats(2, 64))
    for index, name in enumerate(HOSTILE):
        scopes = (f"/{name}/{name}/{name}", f"/{name}/{name}/Relu", f"/{name}/Mul")
        model = clean(x=name, w=f"{name}.weight", g=f"{name}g", y=f"{name}y", names=scopes)
        model.doc_string = model.graph.name = model.producer_name = name
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
        check(bridge.convert(model), tmp_path / f"net{index}", x)
        text = (tmp_path / f"net{index}" / "model.py").read_text()
        assert text.isascii() and text.replace("\n", "").isprintable()
        names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
        assert not names & {"os", "__import__", "exit", "SystemExit"}
    assert_clean_under_ruff(tmp_path)


@pytest.mark.parametrize("count", [3, len(HOSTILE)])
def test_strings_in_attributes_and_constants(count, tmp_path):
    texts = HOSTILE[len(NAMES) :][:count] if count == 3 else HOSTILE
    nodes = [
        helper.make_node("StringConcat", ["x", "suffixes"], ["joined"]),
        helper.make_node(
            "LabelEncoder",
            ["x"],
            ["encoded"],
            domain="ai.onnx.ml",
            keys_strings=texts,
            values_strings=texts[::-1],
            default_string=HOSTILE[len(NAMES)] * count,
        ),
    ]
    x = np.array([*texts[1:], "unknown"], dtype=object)
    suffixes = {"suffixes": np.array([texts], dtype=object)}
    model = make_model(nodes, {"x": x}, ["joined", "encoded"], suffixes, domains={"ai.onnx.ml": 4})
    check(bridge.convert(model), tmp_path, x)
    assert_clean_under_ruff(tmp_path)


def test_inputs_go_by_name_and_are_checked(tmp_path):
    names = ["input", "Mask", "input.1", "class"]
    model = make_model(
        [helper.make_node("Sum", names, ["y"])], dict.fromkeys(names, floats(2)), "y"
    )
    model = written(bridge.convert(model), tmp_path)
    assert list(inspect.signature(model.forward).parameters) == [
        "input",
        "Mask",
        "input_1",
        "class_",
    ]
    good = torch.ones(2)
    assert model(good, good, class_=good, input_1=good).tolist() == [4, 4]
    for bad in (torch.ones(1, 2), torch.ones(1), good.long(), good.numpy()):
        with pytest.raises(ValueError, match="Input 'Mask' must"):
            model(good, bad, good, good)


def test_narrow_integers_are_widened(tmp_path):
    model, _ = node_model("Add", [np.zeros(1, np.int64)] * 2)
    x = torch.tensor([100], dtype=torch.int8)
    assert written(bridge.convert(model), tmp_path)(x, x).item() == 200


def test_a_trained_module_with_tied_and_frozen_weights(tmp_path):
    module = bridge.convert(blocks())
    module.layers[2].dense.weight = module.layers[0].dense.weight
    module.layers[1].dense.bias.requires_grad_(False)
    module(X).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    model = check(module, tmp_path, X)
    assert model.layers[2].dense.weight is model.layers[0].dense.weight
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False, True]
    assert len(load_file(tmp_path / "weights.safetensors")) == 5
    assert not model.training


def masking():
    nodes = [
        helper.make_node("Cast", ["mask"], ["hidden"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["hidden", "lowest"], ["bias"]),
        helper.make_node("MatMul", ["x", "w"], ["scores"]),
        helper.make_node("Add", ["scores", "bias"], ["y"]),
    ]
    weights = {"lowest": np.finfo(np.float32).min, "w": floats(4, 4)}
    return make_model(nodes, {"x": X.numpy(), "mask": np.zeros(4, bool)}, ["y"], weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts_before_and_after_writing(dtype, tmp_path):
    inputs = (X.to(dtype), torch.tensor([True, False, False, False]))
    module = bridge.convert(masking())
    later = written(module, tmp_path / "later").to(dtype)
    check(module.to(dtype), tmp_path / "before", *inputs)
    assert_identical(later(*inputs), module(*inputs))
    assert later(*inputs).isfinite().all()


def test_a_fresh_model_needs_only_a_state_dict_and_can_be_moved(tmp_path):
    module = bridge.convert(masking())
    to_source(module, tmp_path / "first")
    model = imported(shutil.move(tmp_path / "first", tmp_path / "second")).Model()
    model.load_state_dict(module.state_dict())
    assert_identical(model(X, X[0] > 0), module(X, X[0] > 0))
    assert all(tensor.is_meta for tensor in model.to("meta").buffers())


@pytest.mark.parametrize("kind", ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2FNUZ", "UINT16"])
def test_unusual_weight_types(kind, tmp_path):
    levels = np.arange(8).astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, kind)))
    model, _ = node_model("DequantizeLinear", [levels, np.float32(0)], constant=[0])
    assert check(bridge.convert(model), tmp_path, torch.tensor(2.0))(torch.tensor(2.0))[7] == 14


def test_huge_attributes_stay_out_of_the_code(tmp_path):
    keys = list(range(5000))
    attributes = {"keys_int64s": keys, "values_floats": floats(5000).tolist()}
    x = np.array([7, 4999, -1])
    model, _ = node_model(
        "LabelEncoder", [x], attributes, domain="ai.onnx.ml", domains={"ai.onnx.ml": 4}
    )
    check(bridge.convert(model), tmp_path, torch.from_numpy(x))
    assert (tmp_path / "model.py").stat().st_size < 2000


def test_stock_layers_put_in_by_the_user(tmp_path):
    module = bridge.convert(blocks())
    module.layers[0].dense = nn.Sequential(
        nn.Linear(4, 8, bias=False),
        nn.BatchNorm1d(8, momentum=None),
        nn.Unflatten(1, (2, 4)),
        nn.Conv1d(2, 2, 3, padding="same", padding_mode="circular", groups=2),
        nn.GroupNorm(1, 2, affine=False),
        nn.MaxPool1d(2),
        nn.Flatten(),
        nn.LayerNorm(4, bias=False),
        nn.Dropout(0.25),
    )
    module.layers[1].relu = nn.Sequential()
    module.layers[1].relu.add_module("an odd-name", nn.PReLU(4))
    module.layers[2].relu = nn.LeakyReLU(0.3)
    module.layers[2].dense = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", bias=False)
    module.spare = nn.ModuleDict({"rnn": nn.LSTM(2, 3, 2), "heads": nn.MultiheadAttention(4, 2)})
    module.train()(X)
    model = check(module.eval(), tmp_path, X)
    assert repr(model.layers[0].dense) == repr(module.layers[0].dense)
    assert_clean_under_ruff(tmp_path)


def test_an_edited_graph(tmp_path):
    module = bridge.convert(blocks())
    graph, output = module.graph, module.graph.output_node()
    with graph.inserting_before(output):
        y = graph.call_function(torch.softmax, (output.args[0],), {"dim": -1})
        y = graph.call_function(nn.functional.gelu, (y,), {"approximate": "tanh"})
        graph.call_method("mul_", (y, 3))
        y = graph.call_function(operator.sub, (1, y))
        y = graph.call_function(operator.getitem, (y, (Ellipsis, slice(1, None))))
        output.args = ({"y": graph.call_method("to", (y, torch.float64))},)
    module.recompile()
    check(module, tmp_path, X)
    assert_clean_under_ruff(tmp_path)


def test_a_converted_model_inside_another_keeps_its_checks(tmp_path):
    module = bridge.convert(blocks())
    module.layers[0].relu = bridge.convert(node_model("Softmax", [X.numpy()])[0])
    with pytest.raises(ValueError, match="Input 'in0' must be"):
        check(module, tmp_path, X)(X[:1])


def test_size_arithmetic_keeps_its_precedence(tmp_path):
    check(bridge.convert(sizes()), tmp_path, torch.from_numpy(floats(2, 3, 4, 5)))


def custom(cls, **attributes):
    bridge.register_op("Scale", domain="com.acme")(cls)
    return bridge.convert(node_model("Scale", [X.numpy()], attributes, domain="com.acme")[0])


def test_a_users_operator_is_imported(tmp_path):
    module = custom(custom_layers.Scale, factor=1.5, **{"a=exit()": "')\nexit()"})
    assert_identical(check(module, tmp_path, X)(X), X * 3 + 1)
    assert "from tests.codegen.custom_layers import Scale" in (tmp_path / "model.py").read_text()


class Branching(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.twice = 2 * limit

    def forward(self, x):
        return x if x.sum() > self.twice else -x


def replaced_by(forward):
    cls = type("Local", (nn.Module,), {"forward": forward})
    return lambda module: module.layers[0].add_module("relu", cls())


REFUSALS = {
    "limit.*control flow": lambda m: m.layers[0].add_module("relu", Branching(3.0)),
    "cannot import.*in training": replaced_by(lambda self, x: x * (2 if self.training else 1)),
    "optional arguments": replaced_by(lambda self, x, y=None: x if y is None else x + y),
    "tests the types": replaced_by(lambda self, x: x if isinstance(x, torch.Tensor) else x[0]),
    "tensors from nothing": replaced_by(lambda self, x: x + torch.randn(4)),
    "gradients off": replaced_by(lambda self, x: torch.no_grad()(torch.sin)(x)),
    "hook": lambda m: m.layers[0].dense.register_forward_hook(lambda *_: None),
    "remove_parametrizations": lambda m: parametrizations.weight_norm(m.layers[0].dense),
    "meta device": lambda m: m.to("meta"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_written_is_refused(message, tmp_path):
    module = bridge.convert(blocks())
    REFUSALS[message](module)
    with pytest.raises(ExportError, match=message):
        to_source(module, tmp_path / "a" / "net")
    assert not files(tmp_path)


def test_intermediates_are_freed(tmp_path):
    nodes, x = [], "x"
    for index in range(40):
        name = "".join(chr(97 + digit) for digit in divmod(index, 26))
        nodes += [
            helper.make_node("Sin", [x], [f"s{name}"], f"/first_{name}/Sin"),
            helper.make_node("Cos", [x], [f"c{name}"], f"/second_{name}/Cos"),
            helper.make_node("Add", [f"s{name}", f"c{name}"], [x := name], f"/third_{name}/Add"),
        ]
    model = written(bridge.convert(make_model(nodes, {"x": X.numpy()}, [x])), tmp_path)
    made, alive = [], []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                made.append(weakref.ref(result))
                alive.append(sum(each() is not None for each in made))
            return result

    with Counting():
        model(X)
    assert len(alive) == 120 and max(alive[:-24]) <= 4


def test_overwriting(tmp_path):
    (tmp_path / "ops").mkdir()
    (tmp_path / "ops" / "mine.py").write_text("mine")
    with pytest.raises(ExportError, match="overwrite=True"):
        to_source(bridge.convert(blocks()), tmp_path)
    with pytest.raises(ExportError, match="is a file"):
        to_source(bridge.convert(blocks()), tmp_path / "ops" / "mine.py", overwrite=True)
    for model in (masking(), blocks()):
        to_source(module := bridge.convert(model), tmp_path, overwrite=True)
        assert imported(tmp_path).load().state_dict().keys() == module.state_dict().keys()
    assert (tmp_path / "ops" / "mine.py").read_text() == "mine"
    assert not list(tmp_path.glob(".*"))


def test_a_failure_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    to_source(bridge.convert(blocks()), tmp_path)
    before, rename = files(tmp_path), Path.rename

    def failing(source, target):
        if source.parent.name == "new" and source.name == "weights.safetensors":
            raise OSError("No space left on device")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(ExportError, match="No space left"):
        to_source(bridge.convert(sizes()), tmp_path, overwrite=True)
    assert files(tmp_path) == before


def test_only_what_is_needed_is_shipped(tmp_path):
    to_source(bridge.convert(sizes()), tmp_path)
    text = "".join(path.read_text() for path in (tmp_path / "ops").glob("*.py"))
    assert "class TopK" in text and "Sub = " not in text and "class Conv" not in text


def test_every_operator_can_be_shipped_alone(tmp_path):
    """Ruff finds any name that the copies lack, or import for nothing."""
    homes = (runtime, input_checks)
    helpers = [e for home in homes for e in vars(home).values() if inspect.getmodule(e) is home]
    for index, cls in enumerate([*registry.built_in().values(), *helpers]):
        (tmp_path / f"ops{index}").mkdir()
        for name, text in shipping.ship([(cls.__module__, cls.__name__)]).items():
            (tmp_path / f"ops{index}" / name).write_text(text)
    assert_clean_under_ruff(tmp_path, "--config", Path(__file__).parents[2] / "pyproject.toml")
