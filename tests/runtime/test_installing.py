"""install(), and the exec command."""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
import textwrap
from pathlib import Path

import onnxruntime as real
import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge import runtime
from onnx2torch_bridge.cli import main
from onnx2torch_bridge.errors import UnsupportedError
from onnx2torch_bridge.ops.math.elementwise import Neg
from onnx2torch_bridge.validation.sessions import require_onnxruntime
from tests.runtime.support import RELU, X, model_bytes, python, session, under_exec

pytestmark = pytest.mark.filterwarnings("ignore:These modules imported onnxruntime")


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    runtime.uninstall()
    assert sys.modules["onnxruntime"] is real


@pytest.fixture
def without_the_real_one(monkeypatch):
    folder = Path(real.__file__).parents[1]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [each for each in sys.path if Path(each) != folder])
        for name in [name for name in sys.modules if name.split(".")[0] == "onnxruntime"]:
            patch.delitem(sys.modules, name)
        yield
        runtime.uninstall()


def test_imports_give_the_runtime():
    with pytest.warns(UserWarning, match="imported onnxruntime before install"):
        runtime.install()
    import onnxruntime
    from onnxruntime.capi import _pybind_state
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    assert onnxruntime is runtime and _pybind_state.get_device is runtime.get_device
    with pytest.raises(InvalidArgument):
        session(onnxruntime).run(["q"], {"x": X})
    assert importlib.util.find_spec("onnxruntime.training") is None


def test_the_real_package_lends_its_tools():
    runtime.install()
    from onnxruntime import datasets

    opened = runtime.InferenceSession(datasets.get_example("sigmoid.onnx"))
    assert opened.run(None, {"x": torch.zeros(3, 4, 5)})[0].unique().tolist() == [0.5]


def test_it_looks_installed_where_the_real_one_is_absent(without_the_real_one):
    assert importlib.util.find_spec("onnxruntime") is None
    runtime.install()
    assert importlib.util.find_spec("onnxruntime").submodule_search_locations
    assert importlib.metadata.version("onnxruntime") == runtime.__version__
    helper = importlib.import_module("onnxruntime.transformers.io_binding_helper")
    assert helper.TypeHelper.ort_type_to_torch_type("tensor(float)") is torch.float32
    with pytest.raises(ImportError):
        importlib.import_module("onnxruntime.quantization")
    with pytest.raises(UnsupportedError, match="pip install onnxruntime"):
        require_onnxruntime()
    assert importlib.import_module("onnxruntime") is runtime


def test_verify_and_check_still_compare_with_the_real_one(monkeypatch):
    runtime.install()
    assert require_onnxruntime() is real
    monkeypatch.setattr(Neg, "forward", lambda self, x: x + 1)
    assert not bridge.verify(model_bytes(RELU))
    with pytest.raises(bridge.BridgeError, match="'z'"):
        bridge.export(bridge.convert(model_bytes(RELU)), check=True)
    assert importlib.import_module("onnxruntime") is runtime


def test_verify_refuses_a_stand_in_that_was_put_there_by_hand(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "onnxruntime", runtime)
        with pytest.raises(UnsupportedError, match="needs the real onnxruntime"):
            require_onnxruntime()


def test_a_device_overrides_the_providers():
    runtime.install(device="meta")
    opened = session(runtime, providers=["CPUExecutionProvider"])
    assert opened.get_providers() == ["METAExecutionProvider", "CPUExecutionProvider"]
    assert opened.run(["y"], {"x": torch.tensor(X)})[0].is_meta
    with pytest.raises(UnsupportedError, match="not available"):
        runtime.install(device="cuda:99")


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))


@pytest.mark.parametrize("start", [["app.py"], ["-m", "app"]])
def test_exec_reaches_workers_and_passes_everything_on(start, tmp_path):
    write(tmp_path / "site/sitecustomize.py", "MARK = 'theirs'")
    write(
        tmp_path / "app.py",
        """
        import json, multiprocessing, subprocess, sys
        import sitecustomize

        def name():
            import onnxruntime
            return onnxruntime.__name__

        if __name__ == "__main__":
            names = [name()]
            for method in multiprocessing.get_all_start_methods():
                with multiprocessing.get_context(method).Pool(1) as pool:
                    names.append(pool.apply(name))
            child = [sys.executable, "-c", "import app; print(app.name())"]
            names.append(subprocess.check_output(child, text=True).strip())
            print(json.dumps([names, sys.argv[1:], sitecustomize.MARK, "torch" in sys.modules]))
            sys.exit(7)
        """,
    )
    arguments = ["--device", "theirs", "-h", "--", "a b"]
    done = under_exec("--device", "cpu", *start, *arguments, cwd=tmp_path, paths=["site"])
    assert done.returncode == 7, done.stderr
    names, *rest = json.loads(done.stdout)
    assert set(names) == {runtime.__name__} and rest == [arguments, "theirs", False]


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_exec_with_a_device_custom_operators_and_a_fork(tmp_path):
    text = "g (float[N] x) => (float[N] y) { t = acme.Twice(x) y = Neg(t) }"
    (tmp_path / "model.onnx").write_bytes(model_bytes(text))
    write(
        tmp_path / "operators.py",
        """
        import torch, onnx2torch_bridge as bridge

        @bridge.register_op("Twice", domain="acme")
        class Twice(torch.nn.Module):
            def forward(self, x):
                return 2 * x
        """,
    )
    write(
        tmp_path / "app.py",
        """
        import multiprocessing, numpy, onnxruntime, torch

        torch.set_num_threads(2)
        session = onnxruntime.InferenceSession("model.onnx", providers=["CUDAExecutionProvider"])

        def total():
            return session.run(None, {"x": numpy.ones(10**6, "f4")})[0].sum()

        print(*session.get_providers(), total())
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply_async(total).get(60))
        """,
    )
    command = ["-m", "onnx2torch_bridge", "--import", "operators", "exec", "--device", "cpu"]
    done = python(*command, "app.py", cwd=tmp_path)
    assert done.stdout.split() == ["CPUExecutionProvider", "-2e+06", "-2e+06"], done.stderr


def test_exec_called_from_python_returns_the_exit_code(tmp_path):
    write(tmp_path / "app.py", "raise SystemExit(7)")
    assert main(["exec", str(tmp_path / "app.py")]) == 7


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Missing argument"),
        (["missing.py"], "no script or command"),
        (["--devise", "cpu", __file__], "no option '--devise'"),
        (["--device", "cuda:99", __file__], "not available"),
    ],
)
def test_exec_refuses_bad_input(arguments, words, capsys):
    assert main(["exec", *arguments]) == 2
    assert words in capsys.readouterr().err
