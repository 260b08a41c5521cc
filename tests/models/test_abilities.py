"""What torch can do with the real models. `python -m model_zoo.capabilities` tabulates the same."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import pytest
import torch

import onnx2torch_bridge as bridge
from model_zoo import abilities, light
from model_zoo.downloads import Store, Unavailable, default_cache
from model_zoo.subjects import Subject
from model_zoo.suite import RECIPES, built_folder
from onnx2torch_bridge.compare import Tolerance
from tests.helpers import SHARED, shared

FOLDERS = {
    model.parent.name: model.parent
    for group in ("zoo", "models", "cases")
    for model in sorted(SHARED.glob(f"{group}/*/model.onnx"))
}
NAMES = ["minilm", *FOLDERS]
# Its branch for 8 kHz fails on the data set's 16 kHz input, and torch.cond traces both.
TRACEABLE = [name for name in NAMES if name != "silero-vad"]
SLOW_TO_TRACE = {
    n for n in NAMES if n.startswith(("ppocr", "shuffle", "super", "ultra", "version"))
}
SLOW = SLOW_TO_TRACE - {"ppocr-v2-cls"}


@cache
def subject(name):
    if name != "minilm":
        return Subject.of(FOLDERS.get(name) or shared(name))
    try:
        return Subject.of(built_folder(name, RECIPES[name][0], Store(default_cache())))
    except Unavailable as reason:
        pytest.skip(str(reason))


def models(slow=(), names=NAMES):
    marked = [pytest.param(n, marks=[pytest.mark.exhaustive] * (n in slow)) for n in names]
    return pytest.mark.parametrize("name", marked)


@models()
def test_on_gpu(name, gpu, request):
    if gpu == "fake" and name in SLOW and not request.config.getoption("--exhaustive"):
        pytest.skip("needs --device cuda or --exhaustive")
    waits = abilities.on_gpu(subject(name), gpu) != abilities.YES
    assert waits == (gpu in ("fake", "cuda") and name.startswith(("silero", "if_")))


@pytest.mark.parametrize("name", light.NAMES)
def test_architecture_on_gpu(name, gpu, tmp_path, request):
    if gpu == "fake" and name != "squeezenet" and not request.config.getoption("--exhaustive"):
        pytest.skip("needs --device cuda or --exhaustive")
    assert abilities.on_gpu(Subject.of_light(name, tmp_path), gpu) == abilities.YES


@pytest.mark.parametrize("name", light.NAMES)
def test_cuda_graph_on_gpu(name, gpu, tmp_path):
    if gpu != "cuda":
        pytest.skip("needs --device cuda")
    on_cpu = Subject.of_light(name, tmp_path)
    module = bridge.convert(on_cpu.source, device="cuda")
    slot = torch.zeros_like(on_cpu.given[0], device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad():
        with torch.cuda.stream(side):  # Libraries set themselves up on their first call.
            module(slot)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            results = module(slot)
    slot.copy_(on_cpu.given[0])
    graph.replay()
    on_cpu.check(lambda _: results, on_cpu.given)


@models(SLOW_TO_TRACE, TRACEABLE)
def test_compiles_once(name):
    abilities.compiles(subject(name))


@pytest.mark.exhaustive
def test_runs_with_graph_breaks():
    abilities.compiles(subject("silero-vad"), fullgraph=False)


@models(slow=["silero-vad-opset18"], names=["mnist-12", "silero-vad-opset18"])
def test_inductor(name):
    abilities.compiles(subject(name), backend="inductor")


@models({*SLOW_TO_TRACE, "silero-vad-opset18"}, TRACEABLE)
def test_exports(name):
    abilities.exports(subject(name))


@models(
    set(NAMES) - {"mnist-12", "shape_mixed_with_data", "if_branches_use_outer_weights"}, TRACEABLE
)
def test_exports_to_onnx(name, request):
    if name == "ppocr-v4-rec":
        request.applymarker(
            pytest.mark.xfail(reason="torch cannot solve for the heights it takes.")
        )
    abilities.exports_to_onnx(subject(name))


@models(SLOW)
@pytest.mark.parametrize("title", ["vmap", "grad", "threads", "save"])
def test_ability(title, name):
    abilities.CHECKS[title](subject(name))


@models(SLOW)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_casts(dtype, name):
    distance = abilities.casts(dtype, subject(name))
    # Rounding adds up over a deep model, and moves a quantised value by a whole step.
    limit = 0.1 if "int8" in name else 50 * max(torch.finfo(dtype).eps, 1e-6)
    assert distance == abilities.NO_FLOATS or float(distance) <= limit


@pytest.mark.skipif(not FOLDERS, reason="needs ../shared")
def test_runs_in_a_spawned_process(tmp_path, request):
    """One that has imported nothing but what the pickles name."""
    left_out = () if request.config.getoption("--exhaustive") else SLOW
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for each in (subject(name) for name in FOLDERS if name not in left_out):
            file = tmp_path / "model.pt"
            torch.save(each.module, file)
            script = "torch.no_grad()(torch.load(file, weights_only=False))(*x)"
            scope = {"file": file, "x": each.given}
            results = pool.submit(eval, f"(torch := __import__('torch')) and {script}", scope)
            each.check(lambda *_, r=results: r.result(), each.given, tolerance=Tolerance(1e-4))
        # As an argument, a module travels with its weights in shared memory.
        branching = subject("if_branches_use_outer_weights")
        assert pool.submit(bridge.export, branching.module).result() == bridge.export(
            branching.module
        )
