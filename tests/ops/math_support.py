"""Inputs of every element type, and one-line checks of a single node."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, defs, helper
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from onnx2torch_bridge.compare import Tolerance
from tests.helpers import TIGHT, assert_same, node_model, run_bridge, run_onnxruntime, run_reference

# The oracles cannot be fed float8, and every such value is a float32.
FLOAT8 = {np.dtype(getattr(ml_dtypes, name)) for name in dir(ml_dtypes) if "float8" in name}
HALVES = {
    np.dtype(np.float16): Tolerance(rtol=2e-3, atol=1e-3),
    np.dtype(ml_dtypes.bfloat16): Tolerance(rtol=2e-2, atol=1e-2),
}
NEWEST = defs.onnx_opset_version()
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
BROADCASTS = [((2, 1, 4), (3, 1)), ((), ()), ((), (3,)), ((0, 3), (3,))]


def element_types(op_type, opset=NEWEST, constraint=0):
    """The numeric and boolean types that the schema allows."""
    allowed = defs.get_schema(op_type, opset).type_constraints[constraint].allowed_type_strs
    codes = [getattr(TensorProto, name[7:-1].upper()) for name in sorted(allowed)]
    types = [np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code in codes]
    return [dtype for dtype in types if dtype.kind not in "Oc"]


def values(shape, dtype, seed=0):
    """Small values that are never zero."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    size = rng.integers(1, 6, shape) if dtype.kind in "iu" else rng.uniform(0.1, 3, shape)
    return np.asarray(size if dtype.kind == "u" else size * rng.choice([-1, 1], shape), dtype)


def full_range(shape, dtype, seed=0):
    """Integers from the whole range of their type."""
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def run(op_type, *inputs, opset=NEWEST, constant=(), domain="", **attributes):
    """The node's one output."""
    options = {"opset": opset, "constant": constant, "domain": domain}
    return run_bridge(*node_model(op_type, inputs, attributes, **options))[0]


def check(op_type, *inputs, opset=22, constant=(), domain="", outputs=1, **attributes):
    """Compares with onnxruntime, or with onnx.reference where it has no kernel.

    Both round 16-bit floats in their own ways, so those are given to them as float32.
    """
    options = {"opset": opset, "constant": constant, "domain": domain, "outputs": outputs}
    actual = run_bridge(*node_model(op_type, inputs, attributes, **options))
    half = next((x.dtype for x in inputs if x is not None and x.dtype in HALVES), None)
    narrow = {*HALVES, *FLOAT8}
    wide = [x if x is None or x.dtype not in narrow else x.astype(np.float32) for x in inputs]
    model, feeds = node_model(op_type, wide, attributes, **options)
    with np.errstate(all="ignore"):
        try:
            expected = run_onnxruntime(model, feeds)
        except onnxruntime_errors.NotImplemented:
            expected = run_reference(model, feeds)
        if half is not None:
            expected = [y.astype(half) if y.dtype == np.float32 else y for y in expected]
    assert_same(actual, expected, HALVES.get(half, TIGHT))
