"""Real clients do their jobs on onnxruntime, and again under `exec` with onnxruntime hidden.

They come with `pip install -e ".[clients]"`.
"""

import importlib.util
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.helper import make_node

from onnx2torch_bridge import runtime
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import MINILM, PIPER, assert_same, floats, hub_file, make_model
from tests.runtime.support import ROOT, python, under_exec

pytestmark = pytest.mark.exhaustive

JOBS = Path(__file__).with_name("client_jobs.py")
AS_OPTIMIZE_PROMISES = Tolerance(rtol=1e-3, atol=1e-4)


def needs(package):
    is_absent = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(is_absent, reason=f"needs {package}, of the clients extra")


@pytest.fixture(scope="module")
def hiding(tmp_path_factory):
    """A folder whose sitecustomize swaps site-packages for a copy without onnxruntime."""
    folder, packages = tmp_path_factory.mktemp("hiding"), Path(onnxruntime.__file__).parents[1]
    (copy := folder / "packages").mkdir()
    for entry in packages.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (copy / entry.name).symlink_to(entry)
    swap = f"import sys; sys.path[sys.path.index({str(packages)!r})] = {str(copy)!r}"
    (folder / "sitecustomize.py").write_text(swap)
    assert "No module" in python("-c", "import onnxruntime", cwd=folder, paths=[folder]).stderr
    return folder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


def answer(launch, job, folder, **options):
    result = folder.with_name("result.pickle")
    done = launch(JOBS, job, folder, result, cwd=folder.parent, timeout=900, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return pickle.loads(result.read_bytes())


def assert_same_job(job, folder, hiding, tolerance=AS_OPTIMIZE_PROMISES):
    real, expected = answer(python, job, folder)
    ours, actual = answer(under_exec, job, folder, paths=[hiding])
    assert (real, ours) == ("onnxruntime", runtime.__name__)
    assert_same(actual, expected, tolerance)


def add_voice(folder):
    for suffix in ("", ".json"):
        (folder / f"voice.onnx{suffix}").symlink_to(hub_file(PIPER + suffix))


def add_minilm(folder):
    (folder / "model.onnx").symlink_to(hub_file(MINILM))
    for name in ("config", "tokenizer", "tokenizer_config", "special_tokens_map"):
        address = MINILM.replace("onnx/model.onnx", f"{name}.json")
        (folder / f"{name}.json").symlink_to(hub_file(address))


@needs("magika")
def test_magika(folder, hiding):
    for name in ("README.md", "pyproject.toml", "docs/performance-cpu.png", "run"):
        shutil.copy(ROOT / name, folder)
    assert_same_job("magika", folder, hiding)


@needs("piper")
def test_piper(folder, hiding):
    add_voice(folder)
    assert_same_job("piper", folder, hiding)


@needs("piper")
@needs("silero_vad")
def test_silero_vad(folder, hiding):
    add_voice(folder)
    _, (first, second) = answer(python, "piper", folder)
    speech = np.concatenate([first, np.zeros(22050), second])
    at_16_khz = np.interp(np.arange(0, len(speech), 22050 / 16000), range(len(speech)), speech)
    np.save(folder / "speech.npy", at_16_khz.astype(np.float32))
    assert_same_job("silero_vad", folder, hiding)


@needs("fastembed")
def test_fastembed(folder, hiding):
    add_minilm(folder)
    assert_same_job("fastembed", folder, hiding)


@needs("optimum")
def test_optimum_features(folder, hiding):
    add_minilm(folder)
    assert_same_job("optimum_features", folder, hiding)


@needs("optimum")
@pytest.mark.parametrize(
    ("job", "name", "model_class"),
    [
        ("optimum_generate", "distilbert/distilgpt2", "ORTModelForCausalLM"),
        ("optimum_translate", "google-t5/t5-small", "ORTModelForSeq2SeqLM"),
    ],
)
def test_optimum_generates_the_same_tokens(job, name, model_class, folder, hiding):
    hub_file(f"hf://{name}/model.safetensors")
    export = f"""if True:
        import functools, torch, transformers
        # optimum's exporter is written for the TorchScript one, which is no longer the default.
        torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
        from optimum.onnxruntime import {model_class} as Model
        Model.from_pretrained({name!r}, export=True).save_pretrained(".")
        transformers.AutoTokenizer.from_pretrained({name!r}).save_pretrained(".")
    """
    done = python("-c", export, cwd=folder, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    assert_same_job(job, folder, hiding)


@needs("rapidocr_onnxruntime")
def test_rapidocr(folder, hiding):
    assert_same_job("rapidocr", folder, hiding)


def add_small_network(folder, size, last):
    """These clients' own weights are not on the hub, so a convolution stands in for them."""
    nodes = [make_node("Conv", ["x", "w"], ["t"], strides=[8, 8]), make_node(last, ["t"], ["y"])]
    model = make_model(nodes, {"x": floats(1, 3, size, size)}, ["y"], {"w": floats(1, 3, 8, 8) / 9})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")


@needs("insightface")
def test_insightface(folder, hiding):
    add_small_network(folder, 112, "Flatten")
    assert_same_job("insightface", folder, hiding)


@needs("rembg")
def test_rembg(folder, hiding):
    add_small_network(folder, 320, "Sigmoid")
    # The mask is rounded to 8 bits.
    assert_same_job("rembg", folder, hiding, Tolerance(rtol=0, atol=1.5 / 255))
