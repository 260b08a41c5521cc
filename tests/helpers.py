"""Builds small models, and runs them here and in the two oracles."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from onnx2torch_bridge import backend
from onnx2torch_bridge.compare import Tolerance, compare

SHARED = Path(__file__).parents[2] / "shared"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TIGHT = Tolerance(rtol=1e-4, atol=1e-5)


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs ../shared/{relative}")
    return path


def shared_folders(*groups):
    """Parameters for the model folders in these groups of ../shared."""
    folders = [m.parent for group in groups for m in sorted(SHARED.glob(f"{group}/*/model.onnx"))]
    missing = pytest.param(None, marks=pytest.mark.skip(reason="needs ../shared"), id="shared")
    return [pytest.param(folder, id=folder.name) for folder in folders] or [missing]


def hub_file(address):
    """The local path of an hf:// file, or a skip where the hub does not serve it."""
    from huggingface_hub import hf_hub_download

    org, repo, name = address.removeprefix("hf://").split("/", 2)
    try:
        return Path(hf_hub_download(f"{org}/{repo}", name))
    except Exception as error:
        pytest.skip(f"cannot fetch {address}: {type(error).__name__}")


def floats(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def ints(*values):
    return np.array(values, np.int64)


def make_model(nodes, inputs, outputs, weights=None, *, opset=21, dynamic=False, domains=None):
    """`inputs` and `weights` map names to arrays. With `dynamic`, only ranks are declared."""
    declared = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(array.dtype),
            [None] * array.ndim if dynamic else array.shape,
        )
        for name, array in inputs.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        declared,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()],
    )
    opsets = {**{node.domain: 1 for node in nodes}, "": opset, **(domains or {})}
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10 if opset < 23 else 11)


def node_model(
    op_type, inputs, attributes=None, *, outputs=1, constant=(), domain="", **model_options
):
    """A model of one node, and its feeds. `constant` lists the inputs that become initializers."""
    names = ["" if array is None else f"in{i}" for i, array in enumerate(inputs)]
    arrays = {name: np.asarray(a) for name, a in zip(names, inputs, strict=True) if name}
    weights = {names[i]: arrays[names[i]] for i in constant if i < len(names) and names[i]}
    feeds = {name: array for name, array in arrays.items() if name not in weights}
    results = [f"out{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, "the_node", domain=domain, **attributes or {})
    return make_model([node], feeds, results, weights, **model_options), feeds


def run_bridge(model, feeds):
    return list(backend.run_model(model, feeds))


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def run_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def passes_checker(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def assert_same(actual, expected, tolerance=TIGHT):
    difference = compare(actual, expected, tolerance)
    assert difference.matches, f"{difference}\nactual: {actual}\nexpected: {expected}"


def assert_matches_onnxruntime(model, feeds, tolerance=TIGHT):
    assert_same(run_bridge(model, feeds), run_onnxruntime(model, feeds), tolerance)
