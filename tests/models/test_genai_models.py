"""What onnxruntime-genai's builder writes by default, decoded past the window's length."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import onnx2torch_bridge as bridge
from tests.codegen.support import written
from tests.models.genai_models import (
    COMMON,
    FAMILIES,
    VOCABULARY,
    WINDOW,
    build,
    import_builder,
    save_checkpoint,
)

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (2, 3 * WINDOW))
PROMPT = WINDOW + 1


@dataclass
class Source:
    family: str
    folder: Path
    logits: np.ndarray

    @property
    def head_size(self):
        return (COMMON | FAMILIES[self.family])["head_dim"]

    @property
    def runs_on_cpu(self):
        """onnxruntime has Gemma 4's experts only for CUDA."""
        return not self.family.startswith("Gemma4")


@pytest.fixture(scope="module", params=FAMILIES)
def source(request, tmp_path_factory):
    import_builder()
    folder = tmp_path_factory.mktemp(request.param)
    model = save_checkpoint(request.param, folder)
    with torch.no_grad():
        logits = model(torch.tensor(TOKENS), use_cache=False).logits.numpy()
    return Source(request.param, folder, logits)


def steps(run, path, source):
    """The logits of a prompt, and then of one token at a time."""
    graph = onnx.load(path, load_external_data=False).graph
    sizes = {"batch_size": len(TOKENS), "kv_cache_dim": source.head_size}
    sizes |= {"past_sequence_length": 0, "past_sliding_length": WINDOW}
    feeds = {
        each.name: np.zeros(
            [size.dim_value or sizes[size.dim_param] for size in each.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type),
        )
        for each in graph.input
        if each.name.startswith("past")
    }
    names = [each.name for each in graph.input]
    pasts = {"present." + name.split(".", 1)[1]: name for name in feeds}
    positions = next((each for each in graph.input if each.name == "position_ids"), None)
    for start, end in [(0, PROMPT), *((n, n + 1) for n in range(PROMPT, TOKENS.shape[1]))]:
        feeds["input_ids"] = TOKENS[:, start:end]
        feeds["attention_mask"] = np.ones_like(TOKENS[:, :end])
        if positions:
            copies = (3, len(TOKENS), 1)[-len(positions.type.tensor_type.shape.dim) :]
            feeds["position_ids"] = np.tile(np.arange(start, end), copies)
        outputs = run({name: feeds[name] for name in names})
        results = dict(zip((each.name for each in graph.output), outputs, strict=True))
        feeds |= {past: results[present] for present, past in pasts.items()}
        yield results["logits"]


def decode(*arguments):
    return np.concatenate(list(steps(*arguments)), 1).astype(np.float32)


def in_torch(module):
    @torch.no_grad()
    def run(feeds):
        return [y.numpy() for y in module(*map(torch.tensor, feeds.values()))]

    return run


def in_onnxruntime(model):
    """Without its optimisations, it miscomputes some float16 products with four-bit weights."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model, options)
    return lambda feeds: session.run(None, feeds)


def runners(path, source):
    module = bridge.convert(path)
    exported = bridge.export(module)
    yield in_torch(module)
    yield in_torch(bridge.optimize(module))
    if source.runs_on_cpu:
        yield in_onnxruntime(exported.SerializeToString())
    else:
        yield in_torch(bridge.convert(exported))


def errors(actual, expected):
    """For each token, relative to its logits' length."""
    return np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)


@pytest.mark.parametrize(
    ("provider", "precision", "limit"),
    [("cpu", "fp32", 1e-4), ("cuda", "fp16", 2e-2), ("webgpu", "fp16", 2e-2)],
)
def test_floats_match_transformers(source, provider, precision, limit, tmp_path):
    path = build(source.folder, tmp_path, provider, precision)
    for run in runners(path, source):
        assert errors(decode(run, path, source), source.logits).max() < limit


def test_four_bits_match_onnxruntime(source, tmp_path):
    """The builds share their quantised weights, and onnxruntime's CPU runs only its own build.

    They round their tokens differently, which may pick another expert, so the median decides.
    """
    if not source.runs_on_cpu:
        pytest.skip("onnxruntime cannot run it")
    paths = [build(source.folder, tmp_path / ep, ep, "int4") for ep in ("cpu", "cuda", "webgpu")]
    expected = decode(in_onnxruntime(paths[0]), paths[0], source)

    def distance(run, path):
        return np.median(errors(decode(run, path, source), expected))

    assert distance(in_torch(bridge.convert(paths[0])), paths[0]) < 0.01
    assert max(distance(run, path) for path in paths for run in runners(path, source)) < 0.06


def test_every_weight_trains(source, tmp_path):
    path = build(source.folder, tmp_path, "cpu", "fp32")
    module = bridge.convert(path)

    def train(feeds):
        results = module(**{name: torch.tensor(array) for name, array in feeds.items()})
        results[0].logsumexp(2).sum().backward()
        return [result.detach().numpy() for result in results]

    next(steps(train, path, source))
    for name, parameter in module.named_parameters():
        # LFM2's expert_bias only picks experts, so it has no gradient in transformers either.
        assert name.endswith("expert_bias") or parameter.grad.any(), name
    assert not [name for name, _ in module.named_buffers() if name.endswith(("weight", "bias"))]


@pytest.mark.parametrize(
    "source", ["Gemma2ForCausalLM", "Qwen3_5MoeForConditionalGeneration"], indirect=True
)
@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_saving_source_and_compiling(source, precision, tmp_path):
    path = build(source.folder, tmp_path, "cpu", precision)
    module = bridge.convert(path)
    expected = decode(in_torch(module), path, source)
    torch.save(module, tmp_path / "module.pt")
    torch.compiler.reset()
    for copy in (
        torch.load(tmp_path / "module.pt", weights_only=False),
        written(module, tmp_path / "source"),
        torch.compile(module, backend="eager", fullgraph=True, dynamic=True),
    ):
        assert np.median(errors(decode(in_torch(copy), path, source), expected)) < 1e-4
