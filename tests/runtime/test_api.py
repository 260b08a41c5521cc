"""The names, defaults and providers, compared with onnxruntime's."""

import inspect

import onnxruntime
import pytest
import torch
from onnxruntime.transformers.io_binding_helper import TypeHelper as RealTypeHelper

from onnx2torch_bridge import runtime
from onnx2torch_bridge.runtime import providers
from onnx2torch_bridge.runtime import session as sessions
from onnx2torch_bridge.runtime.transformers.io_binding_helper import TypeHelper
from tests.runtime.support import RELU, X, error_on_both, on_both, session

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
LEFT_OUT = {
    "InferenceSession": {"get_provider_graph_assignment_info", "run_with_ortvaluevector"},
    "SessionOptions": {"clear_ep_context_data_read_func", "set_ep_context_data_read_func"},
    "RunOptions": set(),
    "IOBinding": set(),
    "OrtValue": {"as_sparse_tensor", "ort_value_from_sparse_tensor"},
    "OrtDevice": set(),
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_members_and_their_keywords(name):
    ours, theirs = getattr(runtime, name), getattr(onnxruntime, name)
    assert public(theirs) - public(ours) == LEFT_OUT[name]
    for member in public(theirs) & public(ours):
        if inspect.isfunction(real := getattr(theirs, member)) or inspect.ismethod(real):
            wanted = [each for each in inspect.signature(real).parameters if each != "self"]
            taken = inspect.signature(getattr(ours, member)).parameters
            assert [each for each in taken if each != "self"][: len(wanted)] == wanted


def test_only_names_for_compiled_providers_and_model_packages_are_left_out():
    left_out = ("ModelPackage", "OrtEpAssigned", "OrtEpContext", "OrtExternalInitializerInfo")
    names = public(onnxruntime) - public(runtime) - {"import_capi_exception"}
    missing = {name for name in names if not inspect.ismodule(getattr(onnxruntime, name))}
    assert {name for name in missing if not name.startswith(left_out)} == set()


def test_enums_and_exceptions():
    for name in public(runtime):
        if hasattr(getattr(runtime, name), "__members__"):
            on_both(lambda ort, name=name: numbers(getattr(ort, name)))
    on_both(lambda ort: str(ort.GraphOptimizationLevel.ORT_ENABLE_ALL))
    for name, kind in vars(onnxruntime.capi.onnxruntime_pybind11_state).items():
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert issubclass(getattr(runtime.capi.onnxruntime_pybind11_state, name), Exception)


def numbers(enum):
    return {name: int(member) for name, member in enum.__members__.items()}


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_defaults(name):
    def defaults(ort):
        options = getattr(ort, name)()
        values = {each: getattr(options, each) for each in public(options)}
        return {each: str(value) for each, value in values.items() if not callable(value)}

    on_both(defaults)
    error_on_both(lambda ort: setattr(getattr(ort, name)(), "misspelt", 1))


def test_a_session_keeps_the_options_that_it_was_opened_with():
    def kept(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("key", "old")
        opened = session(ort, RELU, options)
        options.intra_op_num_threads = 2
        options.add_session_config_entry("key", "new")
        snapshot = opened.get_session_options()
        return snapshot.intra_op_num_threads, snapshot.get_session_config_entry("key")

    assert on_both(kept) == (1, "old")
    error_on_both(lambda ort: ort.SessionOptions().get_session_config_entry("key"))


def test_what_cannot_be_honoured_is_refused():
    errors = runtime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.Fail, match="register_op"):
        runtime.SessionOptions().register_custom_ops_library("libacme.so")
    with pytest.raises(errors.NotImplemented, match="LoraAdapter"):
        runtime.LoraAdapter()
    with pytest.raises(errors.NotImplemented, match=r"\.ort format"):
        session(runtime, RELU, runtime.SessionOptions(optimized_model_filepath="saved.ort"))


def test_set_seed_repeats_random_operators():
    opened = session(runtime, "g (float[2,2] x) => (float[2,2] y) { y = RandomNormalLike(x) }")

    def draw(seed):
        runtime.set_seed(seed)
        return opened.run(None, {"x": X})[0].tolist()

    assert draw(1) == draw(1) != draw(2)


def test_type_helper():
    assert public(TypeHelper) == public(RealTypeHelper)
    for name in ("float", "float16", "double", "int64", "uint8", "bool"):
        for to in ("numpy", "torch", "onnx"):
            method, text = f"ort_type_to_{to}_type", f"tensor({name})"
            assert getattr(TypeHelper, method)(text) is getattr(RealTypeHelper, method)(text)
    opened = session(runtime)
    assert TypeHelper.get_io_numpy_type_map(opened) == RealTypeHelper.get_io_numpy_type_map(opened)
    with pytest.raises(ValueError, match="bfloat16"):
        TypeHelper.ort_type_to_numpy_type("tensor(bfloat16)")


@pytest.fixture
def with_gpu(monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: request.param)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("with_gpu", [False], indirect=True)
@pytest.mark.parametrize(
    "asked",
    [None, [], [CPU], CPU, [CUDA], [(CUDA, {"device_id": 1}), CPU], ["Unknown"], [1], [CPU, CPU]],
    ids=str,
)
def test_without_a_gpu_every_provider_falls_back_to_the_cpu(asked, with_gpu):
    def chosen(ort):
        opened = session(ort, providers=asked)
        return opened.get_providers(), opened.get_provider_options(), opened.run(None, {"x": X})

    assert on_both(chosen)[0] == [CPU]


def test_malformed_providers():
    error_on_both(lambda ort: session(ort, providers=[1], enable_fallback=0))
    error_on_both(lambda ort: session(ort).set_providers([CPU], [{}, {}]))


@pytest.mark.parametrize("with_gpu", [True], indirect=True)
def test_providers_choose_devices_in_order(with_gpu):
    def devices(*asked):
        found = providers.placements(providers.requests_of(asked, None))
        return [str(placement.device) for placement in found]

    assert runtime.get_available_providers() == [CUDA, CPU] and runtime.get_device() == "GPU"
    assert devices(CPU, CUDA) == ["cpu"]
    assert devices("TensorrtExecutionProvider", CUDA) == ["cuda:0", "cpu"]
    with pytest.warns(UserWarning, match="CoreML"):
        assert devices("CoreMLExecutionProvider", (CUDA, {"device_id": 1})) == ["cuda:1", "cpu"]


@pytest.mark.parametrize("with_gpu", [True], indirect=True)
def test_a_device_that_fails_is_passed_over_and_not_reported(with_gpu, monkeypatch):
    load = sessions.load

    def load_on_the_cpu_only(source, options, device):
        if device.type != "cpu":
            raise torch.OutOfMemoryError("no room")
        return load(source, options, device)

    monkeypatch.setattr(sessions, "load", load_on_the_cpu_only)
    with pytest.warns(UserWarning, match="Falling back from cuda:0: no room"):
        assert session(runtime, providers=[CUDA]).get_providers() == [CPU]
    with pytest.raises(torch.OutOfMemoryError):
        session(runtime, providers=[CUDA], enable_fallback=0)
