"""inspect, run, convert, export and profile, as a user types them."""

import importlib
import json
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx.helper import make_node
from safetensors.torch import load_file

from onnx2torch_bridge.cli import main, torch_files
from tests.data_sets import parsed
from tests.helpers import assert_same, floats, make_model, run_onnxruntime
from tests.reading.test_broken_files import BROKEN

X, W, SHIFT = floats(3, 4), floats(4, 5), floats(5)
HIDDEN = X @ W
Y = np.maximum(HIDDEN, 0) + SHIFT
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's dot")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs in a folder with m.onnx, x.npy and shift.npy. Gives stdout, or stderr on failure."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        make_node("MatMul", ["x", "w"], ["hidden"], "/block/fc/MatMul"),
        make_node("Relu", ["hidden"], ["active"], "/block/Relu"),
        make_node("Add", ["active", "shift"], ["y"], "/Add"),
    ]
    model = make_model(nodes, {"x": X, "shift": SHIFT}, ["y"], {"w": W})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    onnx.save(model, "m.onnx")
    np.save("x.npy", X)
    np.save("shift.npy", SHIFT)

    def run(line, code=0):
        found = main(shlex.split(line))
        out, err = capfd.readouterr()
        assert found == code, out + err
        if code == 2:
            assert not out and err.startswith("error: ") and err.count("\n") == 1, out + err
            return err
        assert not err and "\x1b" not in out
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out

    return run


def test_run_names_the_inputs_that_it_made_up(command):
    assert "made up with seed 0: shift." in command("run m.onnx x.npy")
    assert command("run m.onnx x.npy --json")["made_up"] == ["shift"]
    assert "made up" not in command("run m.onnx x.npy shift.npy")


@pytest.mark.parametrize("name", ["net.pt2", "net.pt", "net.safetensors", "net/"])
def test_a_full_disk_is_an_error_and_leaves_nothing(name, command):
    resource = pytest.importorskip("resource")
    product = [make_node("MatMul", ["x", "w"], ["y"])]
    onnx.save(make_model(product, {"x": X}, ["y"], {"w": floats(4, 1 << 18)}), "wide.onnx")
    before, limits = set(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        assert "too large" in command(f"convert wide.onnx -o {name}", 2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(Path().iterdir()) == before


def test_inspect_shortens_a_size_that_is_a_formula(command):
    model, formula = onnx.load("m.onnx"), " + ".join(["floor(height/2)"] * 25)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = formula
    onnx.save(model, "m.onnx")
    assert f"x: float32[{formula[:37]}..., 4]" in command("inspect m.onnx")
    assert command("inspect m.onnx --json")["inputs"]["x"]["shape"] == [formula, 4]


def test_inspect(command):
    text = command("inspect m.onnx")
    assert "x: float32[n, 4]" in text and "MatMul 1, Relu 1, Add 1" in text
    data = command("inspect m.onnx --json")
    assert data["inputs"]["x"]["shape"] == ["n", 4]
    assert (data["parameters"], data["opsets"], data["syncs"]) == (20, {"ai.onnx": 21}, [])


def test_inspect_lists_syncs_and_unsupported_operators(command):
    onnx.save(parsed("float[3] x", "y = NonZero(x)"), "m.onnx")
    assert "the NonZero node that makes 'y'" in command("inspect m.onnx")
    onnx.save(parsed("float[3] x", "y = Frobnicate(x)"), "m.onnx")
    assert "'Frobnicate': 1 node" in command("inspect m.onnx")
    assert "Frobnicate" in command("run m.onnx", 2)


def drawn_texts(path):
    return [each.text for each in ElementTree.parse(path).findall(".//{*}text")]


@needs_dot
def test_the_drawing_has_groups_and_shapes(command):
    command("inspect m.onnx --svg m.svg --dim n=7")
    assert {"block", "fc: Linear", "ReLU", "7\xd74", "7\xd75"} <= set(drawn_texts("m.svg"))
    command("inspect m.onnx --svg m.svg --depth 0")
    assert "block: 2 operators" in drawn_texts("m.svg")


@needs_dot
def test_the_drawing_enters_subgraphs(command):
    body = """r = If(c) <then_branch = t () => (p) { p = Abs(x) },
        else_branch = e () => (q) { q = Neg(x) }>
        y = Loop(n, "", r) <body = b (i, go, v) => (on, w) { on = Identity(go) w = Sin(v) }>"""
    onnx.save(parsed("float[3] x, bool c, int64 n", body), "m.onnx")
    command("inspect m.onnx --svg m.svg")
    texts = " ".join(drawn_texts("m.svg"))
    assert all(word in texts for word in ("then_branch", "Abs", "Neg", "If", "Sin", "Loop"))


@needs_dot
@pytest.mark.parametrize("name", ["<b>x</b>", 'a"];b[URL="c', "\\N\\", "&lt;&#1;&", "é\x1b\n"])
def test_text_from_the_file_stays_text_in_the_drawing(command, name):
    node = make_node("Relu", [name], ["y"], name)
    onnx.save(make_model([node], {name: X}, ["y"]), "m.onnx")
    command("inspect m.onnx --svg m.svg")
    assert name.replace("\x1b\n", r"\x1b\n") in drawn_texts("m.svg")
    assert "href" not in Path("m.svg").read_text("utf-8")


@pytest.mark.parametrize(
    "inputs",
    [
        *("x.npy shift.npy", "shift.npy x=x.npy", "both.npz", "named.pb x.npy", "data_set"),
        f"x=both.npz shift={json.dumps(SHIFT.tolist(), separators=',:')}",
        "x.npy shift.npy --optimize",
    ],
)
def test_run_reads_each_form_of_input(command, inputs):
    np.savez("both.npz", x=X.astype(np.float64), shift=SHIFT)
    onnx.save_tensor(numpy_helper.from_array(SHIFT, "shift"), "named.pb")
    Path("data_set").mkdir()
    for index, array in enumerate((X, SHIFT)):
        onnx.save_tensor(numpy_helper.from_array(array), f"data_set/input_{index}.pb")
    assert "float32[3, 5]" in command(f"run m.onnx {inputs} -o y.npy")
    assert_same(np.load("y.npy"), Y)


def test_run_saves_intermediates_by_name(command):
    command("run m.onnx x.npy shift.npy --value hidden --value y -o out.npz")
    with np.load("out.npz") as saved:
        assert_same([saved["hidden"], saved["y"]], [HIDDEN, Y])
    command("run m.onnx x.npy shift.npy -o y.pb")
    assert_same(numpy_helper.to_array(onnx.load_tensor("y.pb")), Y)


def test_run_makes_up_seeded_inputs(command):
    first, again, other = (command(f"run m.onnx --dim batch=4 --seed {s} --json") for s in "112")
    assert first["outputs"]["y"]["shape"] == [4, 5]
    assert first == again != other


def test_run_counts_values_that_are_not_finite(command):
    onnx.save(parsed("float[3] x", "y = Log(x)"), "m.onnx")
    found = command("run m.onnx x=[-1,0,1] --json")["outputs"]["y"]
    assert (found["not_finite"], found["max"], found["first"]) == (2, 0, [None, None, 0])
    assert "2 are NaN or infinite" in command("run m.onnx x=[-1,0,1]")


def assert_computes_y(module):
    with torch.no_grad():
        assert_same(module(torch.from_numpy(X), torch.from_numpy(SHIFT)).numpy(), Y)


def test_convert_to_source_and_to_weights(command, monkeypatch, tmp_path):
    command("convert m.onnx -o written_net")
    monkeypatch.syspath_prepend(tmp_path)
    assert_computes_y(importlib.import_module("written_net").load())
    assert "not an empty folder" in command("convert m.onnx -o written_net", 2)
    assert command("convert m.onnx -o w.safetensors --json")["form"] == "weights"
    assert_same(load_file("w.safetensors")["block.fc.weight"].numpy(), W.T)


@pytest.mark.parametrize("name", ["m.pt", "m.pt2"])
def test_convert_and_export_keep_the_answers_and_the_open_size(command, name):
    command(f"convert m.onnx -o {name}")
    is_program = name.endswith("2")
    opened = (
        torch.export.load(name).module() if is_program else torch.load(name, weights_only=False)
    )
    assert_computes_y(opened)
    command(f"export {name} -o back.onnx --check")
    assert_same(run_onnxruntime("back.onnx", {"x": X, "shift": SHIFT}), [Y])


def test_export_traces_any_other_module(command):
    torch.save(torch.nn.Softsign(), "m.pt")
    assert "example inputs" in command("export m.pt -o m2.onnx", 2)
    command("export m.pt x.npy -o m2.onnx")
    assert_same(run_onnxruntime("m2.onnx", {"input": X}), [X / (1 + abs(X))])
    assert "run code" in command("export --help")


def test_convert_frees_the_axes_that_it_is_given(command):
    flatten = [make_node("Reshape", ["x:0", "shape"], ["y"])]
    onnx.save(make_model(flatten, {"x:0": X}, ["y"], {"shape": np.array([12])}), "fixed.onnx")
    command("convert fixed.onnx -o m.pt --dynamic-axes x:0=0:rows,-1:columns")
    assert torch.load("m.pt", weights_only=False)(torch.ones(5, 7)).shape == (35,)
    for text in ("x:0", "x:0=rows", "x:0=0:", "=0:rows", "x:0=0:a,0:b"):
        assert "--dynamic-axes" in command(f"convert fixed.onnx -o m.pt --dynamic-axes {text}", 2)
    assert "'z'" in command("convert fixed.onnx -o m.pt --dynamic-axes z=0:rows", 2)


@pytest.mark.parametrize("name", ["m.pt", "m.pt2", "other.pt"])
def test_export_names_the_axes_that_it_is_given(command, name):
    if name == "other.pt":
        torch.save(torch.nn.Softsign(), name)
        command("export other.pt x.npy -o back.onnx --dynamic-axes input=0:rows")
    else:
        command(f"convert m.onnx -o {name}")
        command(f"export {name} -o back.onnx --dynamic-axes x=0:rows")
        command(f"export {name} -o back.onnx --dynamic-axes x=1:columns", 2)
    sizes = onnx.load("back.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in sizes] == ["rows", 4]


def test_profile(command):
    data = command("profile m.onnx x.npy --runs 2 --json")
    assert {node["name"]: node["op_type"] for node in data["nodes"]} == {
        "/block/fc/MatMul": "Linear",
        "/block/Relu": "ReLU",
        "/Add": "Add",
    }
    assert data["runs"] == 2 and len(data["operators"]) == 3
    assert all(node["shape"] == "[3, 5]" for node in data["nodes"])
    assert "/block/Relu" in command("profile m.onnx --runs 1")


def test_verify_finds_and_saves_a_users_wrong_operator(command, monkeypatch, tmp_path):
    assert "3 of 3 nodes" in command("verify m.onnx x.npy --nodes --all")
    Path("wrong_relu.py").write_text(
        "import torch, onnx2torch_bridge as bridge\nbridge.register_op('Relu')(torch.nn.Tanh)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = command("--import wrong_relu verify m.onnx --save-node bug", 1)
    del sys.modules["wrong_relu"]
    assert "The first to diverge is node '/block/Relu'" in text
    assert command("verify bug --json", 1)["checks"][0]["output"] == "active"


def test_progress_is_drawn_only_on_a_terminal(command, monkeypatch, capfd):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["verify", "m.onnx", "--nodes", "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["matches"] and "Comparing nodes" in err


@pytest.mark.parametrize("cause", BROKEN)
def test_each_broken_file_is_one_line(command, cause):
    Path("m.onnx").write_bytes(BROKEN[cause])
    for line in ("run", "profile", "verify", "verify --nodes", "convert -o out.pt"):
        command(f"{line} m.onnx", 2)
    # inspect reads no large weights.
    command("inspect m.onnx", 0 if "81" in cause or "80" in cause or "no data" in cause else 2)
    command("export m.onnx -o out.pt", 2)
    assert not Path("out.pt").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx absent.npy", "No such file"),
        ("run m.onnx m.onnx", ".npy, .npz or .pb"),
        ("run m.onnx pickled.npy", "pickle"),
        ("run m.onnx shift.npy", "must be float32[n, 4]"),
        ("run m.onnx x.npy shift.npy x.npy", "no input left"),
        ("run m.onnx x=x.npy x=x.npy", "twice"),
        ("run m.onnx z=1", "no input 'z'"),
        ("run m.onnx x=[1,", "not an array"),
        ("run m.onnx shift=null", "must be"),
        ("run m.onnx --dim n", "NAME=SIZE"),
        ("run m.onnx --dim m=3", "no open size"),
        ("run m.onnx --seed 99999999999999999999999", "--seed"),
        ("run m.onnx --value hiden", "hidden"),
        ("run m.onnx --device cuda:99", "device"),
        ("run m.onnx -o y.txt", "saved as"),
        ("run m.onnx -o absent/y.npy", "no folder"),
        ("run m.onnx --value hidden --value y -o y.npy", "Use .npz"),
        ("run m.onnx x.npy -o x.npy", "is an input"),
        ("run m.onnx x=x.npy -o link.npy", "is an input"),
        ("inspect m.onnx --svg m.onnx", "is an input"),
        ("convert m.onnx -o m.onnx", "no known form"),
        ("convert m.onnx -o .", "not an empty folder"),
        ("convert external.onnx -o data.safetensors", "is an input"),
        ("export weights.pt -o weights.pt", "is an input"),
        ("export weights.pt -o out.onnx", "not a module"),
        ("export weights.pt2 -o out.onnx", "Cannot open"),
        ("verify m.onnx --save-node .", "not an empty folder"),
        ("--import absent inspect m.onnx", "Cannot import"),
    ],
)
def test_bad_input_is_refused_and_changes_no_file(command, line, message):
    np.save("pickled.npy", np.array([{}]))
    Path("link.npy").hardlink_to("x.npy")
    torch.save({"w": torch.ones(1)}, "weights.pt")
    shutil.copy("weights.pt", "weights.pt2")
    external = {"save_as_external_data": True, "location": "data.safetensors", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "external.onnx", **external)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in command(line, 2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_missing_external_data_is_one_line(command):
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "m.onnx", **external)
    assert command("verify m.onnx --nodes --json")["matches"]
    Path("w.bin").unlink()
    for line in ("run", "verify", "profile", "convert -o out"):
        assert "'w.bin' is missing" in command(f"{line} m.onnx", 2)


def test_a_failed_write_leaves_the_old_file(command, monkeypatch):
    def fill_the_disk(module, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setitem(torch_files.WRITERS, "module", fill_the_disk)
    Path("m.pt").write_text("old")
    assert "No space" in command("convert m.onnx -o m.pt", 2)
    assert Path("m.pt").read_text() == "old" and not list(Path().glob(".*"))
