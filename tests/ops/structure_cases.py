"""What the tests of shapes, indexing and control flow share."""

import ml_dtypes
import numpy as np
import onnx.parser

from tests.helpers import assert_same, node_model, run_bridge, run_onnxruntime

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16]
CLASSIC = [*INTEGERS, *FLOATS, np.bool_, np.complex64, np.complex128, object]
NARROW = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2fnuz, ml_dtypes.int4, ml_dtypes.uint2]


def retyped(numbers, dtype):
    """As a string, 0 is the empty one."""
    if dtype is not object:
        return numbers.astype(dtype)
    texts = [f"é{int(number):03}" if number else "" for number in numbers.flat]
    return np.array(texts, dtype=object).reshape(numbers.shape)


def counting(*shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32).reshape(shape)


def run(op_type, inputs, attributes=None, **options):
    return run_bridge(*node_model(op_type, inputs, attributes, **options))


def check(op_type, inputs, attributes=None, **options):
    """Compares with onnxruntime, with the later inputs constant and arriving at run time."""
    expected = run_onnxruntime(*node_model(op_type, inputs, attributes, **options))
    for constant in ((), range(1, len(inputs))):
        assert_same(run(op_type, inputs, attributes, constant=constant, **options), expected)
    return expected


def parsed(graph, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{graph}')
