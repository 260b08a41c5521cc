"""IOBinding and OrtValue, side by side with onnxruntime's."""

import numpy as np
import onnx
import pytest
import torch

from onnx2torch_bridge import runtime
from tests.runtime.support import X, error_on_both, on_both, session


@pytest.mark.parametrize("element_type", [np.float32, onnx.TensorProto.FLOAT])
def test_pointers_are_read_and_written_at_each_run(element_type):
    def twice(ort):
        opened, x, y = session(ort), torch.tensor(X), torch.empty(4)
        binding = opened.io_binding()
        binding.bind_input("x", "cpu", 0, element_type, x.shape, x.data_ptr())
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, element_type, (2, 2), y.data_ptr())
        opened.run_with_iobinding(binding)
        first, copies = binding.get_outputs(), binding.copy_outputs_to_cpu()
        x.neg_()
        binding.synchronize_inputs()
        opened.run_with_iobinding(binding)
        return y.tolist(), copies, first[0].numpy().copy(), first[1].data_ptr() == y.data_ptr()

    assert on_both(twice)[0] == [0, 2, 3, 0]


def test_an_output_feeds_the_next_run():
    def loop(ort):
        opened, value, kept = session(ort), ort.OrtValue.ortvalue_from_numpy(X), []
        binding = ort.IOBinding(opened)
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("z", "cpu")
            opened.run_with_iobinding(binding)
            kept.append(value := binding.get_outputs()[0])
        return [each.numpy().copy() for each in kept]

    on_both(loop)


def test_one_buffer_is_both_input_and_output():
    def in_place(ort):
        opened, x = session(ort, "g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }"), X.copy()
        binding = opened.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(x))
        opened.run_with_iobinding(binding)
        return x

    np.testing.assert_array_equal(on_both(in_place), -X)


def test_an_empty_input_needs_no_address():
    def call(ort):
        opened = session(ort)
        binding = opened.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, (0, 2), 0)
        binding.bind_output("y")
        opened.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    on_both(call)


SPACE = np.zeros(16, np.float32)
MISUSES = {
    "no outputs": lambda b: b.clear_binding_outputs(),
    "no inputs": lambda b: b.clear_binding_inputs(),
    "unknown input": lambda b: b.bind_cpu_input("q", X),
    "unknown output": lambda b: b.bind_output("q"),
    "input type": lambda b: b.bind_cpu_input("x", X.astype(float)),
    "list": lambda b: b.bind_cpu_input("x", [[1, 2]]),
    "output shape": lambda b: b.bind_output("y", "cpu", 0, np.float32, (1, 2), SPACE.ctypes.data),
    "output type": lambda b: b.bind_output("y", "cpu", 0, np.int32, (2, 2), SPACE.ctypes.data),
    "null": lambda b: b.bind_output("y", "cpu", 0, np.float32, (2, 2), 0),
    "no shape": lambda b: b.bind_output("y", buffer_ptr=SPACE.ctypes.data),
}


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_misuse(misuse):
    def call(ort):
        opened = session(ort)
        binding = opened.io_binding()
        binding.bind_cpu_input("x", X)
        binding.bind_output("y")
        misuse(binding)
        opened.run_with_iobinding(binding)

    error_on_both(call)
    assert not SPACE.any()


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint16", "bool"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_value_shares_its_array(dtype, shape):
    def facts(ort):
        array = np.zeros(shape, dtype)
        value = ort.OrtValue.ortvalue_from_numpy(array)
        value.update_inplace(np.ones(shape, dtype))
        getters = "shape data_type element_type device_name tensor_size_in_bytes is_tensor"
        answers = [getattr(value, name)() for name in getters.split()]
        return array, answers, value.data_ptr() == array.ctypes.data, np.array(value)

    assert on_both(facts)[0].all()


def test_dlpack_shares_memory_both_ways():
    def shares(ort):
        tensor = torch.tensor(X)
        return torch.from_dlpack(ort.OrtValue.from_dlpack(tensor)).data_ptr() == tensor.data_ptr()

    assert on_both(shares)


def test_bfloat16_by_its_bits():
    def call(ort):
        bits = torch.tensor([1.5, -2], dtype=torch.bfloat16).view(torch.uint16).numpy()
        value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        opened = session(ort, "g (bfloat16[2] x) => (float[2] y) { y = Cast <to = 1> (x) }")
        (result,) = opened.run_with_ort_values(None, {"x": value})
        return value.data_type(), result.numpy().tolist(), opened.run(None, {"x": value})

    assert on_both(call)[1] == [1.5, -2]


def test_a_sequence_passes_between_sessions():
    def call(ort):
        split = session(ort, "g (float[2,2] x) => (seq(float[1,2]) s) { s = SplitToSequence(x) }")
        count = session(ort, "g (seq(float[1,2]) s) => (int64 n) { n = SequenceLength(s) }")
        (s,) = split.run_with_ort_values(None, {"x": ort.OrtValue.ortvalue_from_numpy(X)})
        return s.data_type(), s.is_tensor(), s.is_tensor_sequence(), count.run(None, {"s": s})

    on_both(call)


def test_an_update_of_another_type_or_size_is_refused():
    value = runtime.OrtValue.ortvalue_from_shape_and_type((2, 2), np.float32)
    for wrong in (X.astype(np.int32), X[0]):
        with pytest.raises(RuntimeError, match="does not fit"):
            value.update_inplace(wrong)
