"""InferenceSession, side by side with onnxruntime's."""

import gc
import json
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from onnx2torch_bridge import ConvertedModule, runtime
from tests.helpers import assert_same, floats, shared_folders
from tests.runtime.support import (
    RELU,
    X,
    described,
    error_on_both,
    model_bytes,
    on_both,
    session,
)

INTEGERS = "g (int64[] x) => (int64[] y) { y = Identity(x) }"
STRINGS = "g (string[N] x) => (string[N] y) { y = Identity(x) }"
SEQUENCE = "g (seq(float[N]) x) => (seq(float[N]) y) { y = Identity(x) }"
OPTIONAL = "g (optional(float[N]) x) => (optional(float[N]) y) { y = Identity(x) }"
MAP_OUT = """g (float[N,2] x) => (seq(map(int64, float)) y)
    { y = ai.onnx.ml.ZipMap <classlabels_int64s = [1, 2]> (x) }"""
MAP_IN = """g (map(string, float) x) => (float[1,2] y)
    { y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }"""
GATHER = "g (float[N] x, int64[M] i) => (float[M] y) { y = Gather(x, i) }"
ADD = "g (float[N] a, float[M] b) => (float[N] y) { y = Add(a, b) }"
SCALE = "g (float[N,2] x) => (float[N,2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
SHAPES = """g (float[N,2] x, float[-1,3] u, float["past + 1"] v)
    => (float[1,2] a, float[A,B] b, float[7,7] c, float[2] d, float[?,?] e, float[] f, int64[K] s)
    { a = Relu(x) b = Relu(x) c = Relu(x) d = Relu(x) e = Relu(u) f = Relu(v) s = Shape(x) }"""

FEEDS = {
    "array": (RELU, {"x": X}),
    "nested lists": (RELU, {"x": [[1, -2]]}),
    "list of arrays": (RELU, {"x": [np.ones(2)]}),
    "transposed": (RELU, {"x": X.T}),
    "reversed": (RELU, {"x": X[::-1]}),
    "one row reversed": (RELU, {"x": X[:1][::-1]}),
    "broadcast": (RELU, {"x": np.broadcast_to(X[0], (3, 2))}),
    "read-only": (RELU, {"x": np.frombuffer(X.tobytes(), np.float32).reshape(2, 2)}),
    "unaligned": (RELU, {"x": np.frombuffer(b"-" + X.tobytes(), "f4", offset=1).reshape(2, 2)}),
    "empty": (RELU, {"x": X[:0]}),
    "0-d": (INTEGERS, {"x": np.array(3)}),
    "long long": (INTEGERS, {"x": np.array([3], np.longlong)}),
    "empty list": (INTEGERS, {"x": []}),
    "unicode": (STRINGS, {"x": np.array(["a", "é"])}),
    "objects": (STRINGS, {"x": np.array(["a", 1], object)}),
    "list of strings": (STRINGS, {"x": ["a", "bc"]}),
    "sequence": (SEQUENCE, {"x": [X[0], X.ravel()]}),
    "empty sequence": (SEQUENCE, {"x": []}),
    "optional": (OPTIONAL, {"x": X[0]}),
    "optional left out": (OPTIONAL, {}),
    "optional None": (OPTIONAL, {"x": None}),
    "map out": (MAP_OUT, {"x": X}),
    "map in": (MAP_IN, {"x": {"b": 3}}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("text", "feed"), FEEDS.values(), ids=FEEDS)
def test_feeds(text, feed):
    def thrice(ort):
        opened = session(ort, text)
        return [opened.run(None, feed) for _ in range(3)]

    on_both(thrice)


BAD_CALLS = {
    "missing": (RELU, None, {}, "ValueError"),
    "unknown input": (RELU, None, {"x": X, "q": X}, "InvalidArgument"),
    "weight": (SCALE, None, {"x": X, "w": X[0]}, "InvalidArgument"),
    "unknown output": (RELU, ["q"], {"x": X}, "InvalidArgument"),
    "name alone": (RELU, "y", {"x": X}, "TypeError"),
    "float64": (RELU, None, {"x": X.astype(float)}, "InvalidArgument"),
    "int32": (INTEGERS, None, {"x": np.ones(1, np.int32)}, "InvalidArgument"),
    "rank": (RELU, None, {"x": X[0]}, "InvalidArgument"),
    "size": (RELU, None, {"x": floats(1, 3)}, "InvalidArgument"),
    "None": (RELU, None, {"x": None}, "Fail"),
    "ragged": (RELU, None, {"x": [[1], [1, 2]]}, "RuntimeError"),
    "number": (INTEGERS, None, {"x": 3}, "RuntimeError"),
    "numbers for strings": (STRINGS, None, {"x": X[0]}, "InvalidArgument"),
    "array for sequence": (SEQUENCE, None, {"x": X}, "InvalidArgument"),
    "array for map": (MAP_IN, None, {"x": X}, "InvalidArgument"),
    "index": (GATHER, None, {"x": X[0], "i": [5]}, "InvalidArgument"),
    "broadcast": (ADD, None, {"a": [1, 2], "b": [1, 2, 3]}, "Fail"),
}


@pytest.mark.parametrize(("text", "names", "feed", "error"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_calls(text, names, feed, error):
    assert error_on_both(lambda ort: session(ort, text).run(names, feed)) == error


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("missing.onnx", "NoSuchFile"),
        (__file__, "InvalidProtobuf"),
        (model_bytes(RELU)[:40], "InvalidProtobuf"),
        (b"", "InvalidArgument"),
        (model_bytes("g (float x) => (float y) { y = Nope(x) }"), "InvalidGraph"),
        (model_bytes("g (float x) => (float y) { y = acme.Nope(x) }"), "Fail"),
        (3, "TypeError"),
    ],
    ids=range(7),
)
def test_bad_models(source, error):
    assert error_on_both(lambda ort: ort.InferenceSession(source)) == error


@pytest.mark.parametrize("names", [None, [], ["z"], ("z", "y"), ["y", "y"]])
def test_output_names(names):
    on_both(lambda ort: session(ort).run(names, {"x": X}))


def interface(opened):
    meta = opened.get_modelmeta()
    return (
        described(opened.get_inputs()),
        described(opened.get_outputs()),
        described(opened.get_overridable_initializers()),
        [getattr(meta, name) for name in dir(onnxruntime.ModelMetadata) if name[0] != "_"],
    )


@pytest.mark.parametrize("text", [SHAPES, INTEGERS, STRINGS, SEQUENCE, OPTIONAL, MAP_OUT])
def test_descriptions(text):
    on_both(lambda ort: interface(session(ort, text)))
    on_both(lambda ort: str(session(ort, text).get_inputs()[0]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("folder", shared_folders("models", "zoo", "exporters"))
def test_descriptions_of_real_models(folder):
    on_both(lambda ort: interface(ort.InferenceSession(folder / "model.onnx")))


def test_metadata_and_external_data(tmp_path):
    model = onnx.load_from_string(model_bytes(SCALE))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(X[0], "w"))
    model.model_version, model.doc_string, model.graph.doc_string = 0, "model", "graph"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)

    def by_path(ort):
        opened = ort.InferenceSession(path)
        return interface(opened), opened._model_path, opened.run(None, {"x": X})

    def by_bytes(ort):
        options = ort.SessionOptions()
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
        return ort.InferenceSession(path.read_bytes(), options).run(None, {"x": X})

    on_both(by_path)
    on_both(by_bytes)


def test_results_belong_to_the_caller():
    text = """g (float[2,2] x) => (float[2,2] a, float[4] b, float[2] w, float[4] c, int64[2] s)
        <float[2] w = {2, 3}, int64[1] flat = {4}>
        { a = Identity(x) b = Reshape(x, flat) c = Identity(b) s = Shape(x) }"""
    opened, fed = session(runtime, text), X.copy()
    expected = session(onnxruntime, text).run(None, {"x": X})
    for _ in range(4):
        for result, wanted in zip(opened.run(None, {"x": fed}), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)
            result[...] = 99
    np.testing.assert_array_equal(fed, X)


def test_only_the_optimized_module_stays():
    def count():
        return sum(issubclass(type(each), ConvertedModule) for each in gc.get_objects())

    before = count()
    opened = session(runtime, SCALE)
    assert count() <= before
    assert_same(opened.run(None, {"x": X}), [X * np.float32([2, 3])])


def test_tensors_in_give_tensors_out():
    (y,) = session(runtime).run(["y"], {"x": torch.tensor(X, requires_grad=True)})
    assert torch.equal(y, torch.tensor(X).relu()) and not y.requires_grad
    ((item,),) = session(runtime, SEQUENCE).run(None, {"x": [torch.ones(2)]})
    assert torch.equal(item, torch.ones(2))
    with pytest.raises(runtime.capi._pybind_state.InvalidArgument, match=r"tensor\(double\)"):
        session(runtime).run(None, {"x": torch.tensor(X).double()})


def test_threads_share_a_session():
    opened = session(runtime, SCALE)
    inputs = [floats(1 + seed % 3, 2, seed=seed) for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: opened.run(None, {"x": x})[0], inputs))
    assert_same(results, [x * np.float32([2, 3]) for x in inputs])


@pytest.mark.parametrize("x", [X, X[0]])
def test_run_async(x):
    def call(ort):
        options, answers = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        opened = session(ort, RELU, options)
        opened.run_async(["z"], {"x": x}, lambda *answer: answers.put(answer), "mine")
        results, data, error = answers.get(timeout=60)
        return results, data, error.split(":")[0]

    on_both(call)


def test_terminate():
    def call(ort):
        options = ort.RunOptions()
        options.terminate = True
        session(ort).run(None, {"x": X}, options)

    assert error_on_both(call) == "Fail"


def test_free_dimension_overrides():
    model = onnx.load_from_string(model_bytes(ADD.replace("(float[N] y)", "(float[?] y)")))
    model.graph.input[1].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def opened(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("N", 2)
        options.add_free_dimension_override_by_denotation("data_batch", 1)
        return ort.InferenceSession(model.SerializeToString(), options)

    assert on_both(lambda ort: interface(opened(ort)))[0][0][2] == [2]
    on_both(lambda ort: opened(ort).run(None, {"a": [1, 2], "b": [3]}))
    error_on_both(lambda ort: opened(ort).run(None, {"a": [1], "b": [3]}))


@pytest.mark.parametrize("operator", ["Mul", "MatMul"])
def test_overridable_initializers(operator):
    text = f"""g (float[2,2] w, float[N,2] x, float[2] b) => (float[N,2] y)
        <float[2,2] w = {{1, 2, 3, 4}}, float[2] b = {{5, 6}}>
        {{ t = {operator}(x, w) y = Add(t, b) }}"""

    def calls(ort):
        opened = session(ort, text)
        overrides = [{}, {"w": X}, {"b": X[0]}, {"w": -X, "b": X[1]}, {}] * 3
        return interface(opened), [opened.run(None, {"x": X, **each}) for each in overrides]

    on_both(calls)
    error_on_both(lambda ort: session(ort, text).run(None, {"x": X, "w": X[0]}))


def test_initializers_from_the_options():
    def call(ort, weight):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(weight)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_initializer("w", value)
        return session(ort, SCALE, options).run(None, {"x": X})

    assert_same(on_both(lambda ort: call(ort, X[1])), [X * X[1]])
    with pytest.raises(runtime.capi._pybind_state.Fail, match="initializer 'w'"):
        call(runtime, X)


@pytest.mark.parametrize("text", [SCALE, MAP_OUT])
def test_the_optimized_file_opens_in_onnxruntime(text, tmp_path):
    options = runtime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    results = session(runtime, text, options).run(None, {"x": X})
    saved = onnxruntime.InferenceSession(options.optimized_model_filepath)
    assert_same(saved.run(None, {"x": X}), results)


def test_profiling(tmp_path):
    def runs(ort):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
        opened = session(ort, RELU, options)
        opened.run(None, {"x": X})
        opened.run(None, {"x": X})
        events = json.loads(Path(opened.end_profiling()).read_text())
        return [event["name"] for event in events].count("model_run")

    assert on_both(runs) == 2
    assert on_both(lambda ort: session(ort).end_profiling()) == ""


class Picklable(runtime.InferenceSession):
    def __reduce__(self):
        return type(self), (self._model_bytes, self._sess_options, self._providers)


def test_a_subclass_can_pickle_itself():
    copy = pickle.loads(pickle.dumps(Picklable(model_bytes(RELU))))
    assert_same(copy.run(["z"], {"x": X}), [-X])
