"""Whether two results differ by more than float32's rounding can explain.

The allowance is measured: a copy of the graph shakes the last bits of each step that has no one
right float32 result, and is run many times. Add, Sub, Mul and Div have one, so a mask of -1e9 or
(x + 12582912) - 12582912 earns no allowance, as it would against a float64 run.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

STRICT = (1e-4, 1e-5)
"""The relative error that is always allowed, and the absolute one as a share of the peak."""
OPTIMIZED = (1e-3, 1e-4)
"""What docs/optimizing.md promises."""
_SHAKE = 2.0**-21
_TRIALS = 48
_MARGIN = 4

_SUMS = {
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulNBits", "LSTM", "GRU", "RNN", "Resize"),
    *("ReduceMean", "ReduceSum", "ReduceSumSquare", "Einsum", "AveragePool", "GlobalAveragePool"),
    *("QuantizeLinear", "DynamicQuantizeLinear", "GroupQueryAttention"),
}
"""These, and the norms, have their input shaken, since their terms can cancel."""
_CURVES = {
    *("Sigmoid", "Tanh", "Erf", "Gelu", "Mish", "Softplus", "Elu", "Selu", "Celu", "Log"),
    *("HardSigmoid", "HardSwish", "LogSoftmax", "LSTM", "GRU", "RNN"),
}
"""Their error is absolute near 0."""
_OTHER_INEXACT = {"Softmax", "Exp", "Pow", "Sqrt", "Softsign"}


def shaken(model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = []
    # onnxruntime has no RandomUniformLike after opset 21.
    for opset in copy.opset_import:
        opset.version = min(opset.version, 21)

    def shake(source, result, op_type, middle):
        noise = f"{result}_noise"
        bounds = {"low": middle - _SHAKE, "high": middle + _SHAKE, "seed": float(len(nodes))}
        nodes.append(helper.make_node("RandomUniformLike", [source], [noise], **bounds))
        nodes.append(helper.make_node(op_type, [source, noise], [result]))

    for node in onnx.GraphProto.FromString(model.graph.SerializeToString()).node:
        result, is_sum = node.output[0], node.op_type in _SUMS or "Normal" in node.op_type
        if node.op_type == "RMSNormalization":
            node.op_type = "SimplifiedLayerNormalization"
        if is_sum:
            shake(node.input[0], f"{result}_input", "Mul", 1.0)
            node.input[0] = f"{result}_input"
        if node.op_type == "Softmax":  # Scores beside BERT's mask of -10000 keep three digits.
            bounded, moved, scores = (f"{result}_{part}" for part in ("bounded", "moved", "scores"))
            nodes.append(helper.make_node("Clip", [node.input[0], "lowest", "highest"], [bounded]))
            shake(bounded, moved, "Mul", 0.0)
            nodes.append(helper.make_node("Add", [node.input[0], moved], [scores]))
            node.input[0] = scores
        is_inexact = is_sum or node.op_type in _CURVES | _OTHER_INEXACT
        if "Quantize" in node.op_type or not is_inexact:
            nodes.append(node)
            continue
        node.output[0] = f"{result}_exact"
        nodes.append(node)
        if node.op_type in _CURVES:
            shake(node.output[0], f"{result}_moved", "Add", 0.0)
        shake(nodes[-1].output[0], result, "Mul", 1.0)
    for name, bound in (("lowest", -2500), ("highest", 2500)):
        copy.graph.initializer.append(numpy_helper.from_array(np.array(bound, np.float32), name))
    del copy.graph.node[:]
    copy.graph.node.extend(nodes)
    return copy


def distance(actual, expected):
    """By element. It is infinite where just one is NaN, or infinities differ."""
    with np.errstate(invalid="ignore"):
        gap = np.abs(actual.astype(np.float64) - expected)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(gap), np.inf, gap))


def disagreement(actual, expected, run_shaken, tolerance=STRICT):
    """In words, or None. `run_shaken` gives other results that are as right as `expected`."""
    trials, (rtol, atol) = [], tolerance
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return f"result {index} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
        allowed, gap = rtol * size + atol * size.max(initial=0), distance(got, wanted)
        if (gap > allowed).any():
            trials = trials or [run_shaken() for _ in range(_TRIALS)]
            noise = np.max([distance(trial[index], wanted) for trial in trials], 0)
            allowed = allowed + _MARGIN * noise
        if (wrong := gap > allowed).any():
            return (
                f"result {index} is wrong in {wrong.sum()} of {wrong.size} places: "
                f"{got[wrong][:3]} for {wanted[wrong][:3]}, allowing {allowed[wrong][:3]}"
            )
    return None
