import numpy as np
import pytest
from onnx import TensorProto as T

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.ops.quantized.gguf import FORMATS
from tests.helpers import assert_same, node_model, run_bridge, run_reference

GROUPS = [(3, 5), (3, 39), (2, 62), (256, 7), (10, 3)]
SPELLINGS = [
    *({"bits": bits} for bits in range(1, 9)),
    *({"radix": radix, "group_size": size} for radix, size in GROUPS),
]


@pytest.mark.parametrize("word", [T.UINT8, T.UINT32])
@pytest.mark.parametrize("spelling", SPELLINGS, ids=str)
def test_pack_matches_the_reference_and_unpack_undoes_it(spelling, word):
    rng, radix = np.random.default_rng(0), spelling.get("radix") or 2 ** spelling["bits"]
    for shape, axis in [((2, 67, 3), 1), ((2, 0), -1), ((0, 5), 1), ((1,), 0)]:
        codes, attributes = rng.integers(0, radix, shape, np.uint8), {**spelling, "axis": axis}
        model, feeds = node_model("Pack", [codes], {**attributes, "output_type": word}, opset=29)
        [packed] = run_bridge(model, feeds)
        assert_same([packed], run_reference(model, feeds))
        unpack = node_model("Unpack", [packed, np.int64(shape[axis])], attributes, opset=29)
        assert_same(run_bridge(*unpack), [codes])


@pytest.mark.parametrize(
    "attributes",
    [{}, {"bits": 9}, {"radix": 3}, {"bits": 2, "radix": 3}, {"radix": 3, "group_size": 40}],
)
def test_pack_refuses_other_spellings(attributes):
    with pytest.raises(bridge.BridgeError, match=r"bits|radix"):
        bridge.convert(node_model("Pack", [np.zeros(2, np.uint8)], attributes, opset=29)[0])


@pytest.mark.parametrize("rows", [0, 1, 40])
@pytest.mark.parametrize("name", FORMATS)
def test_random_gguf_blocks_decode_exactly(name, rows):
    layout = FORMATS[name]
    data = np.random.default_rng(0).integers(0, 256, rows * layout.size, np.uint8)
    attributes = {"format": f"gguf:{name}", "shape": [rows, layout.elements]}
    model, feeds = node_model("DequantizePacked", [data], attributes, opset=29)
    with np.errstate(all="ignore"):
        assert_same(run_bridge(model, feeds), run_reference(model, feeds), Tolerance(0, 0))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_scale_byte(name):
    layout = FORMATS[name]
    data = np.arange(256, dtype=np.uint8).repeat(layout.size)
    attributes = {"format": f"gguf:{name}", "shape": [256, layout.elements]}
    model, feeds = node_model("DequantizePacked", [data], attributes, opset=29)
    with np.errstate(all="ignore"):
        assert_same(run_bridge(model, feeds), run_reference(model, feeds), Tolerance(0, 0))


@pytest.mark.parametrize(("name", "shape"), [("gguf:q9", [32]), ("gguf:q4_0", [2, 16])])
def test_gguf_refusals(name, shape):
    attributes = {"format": name, "shape": shape}
    model, _ = node_model("DequantizePacked", [np.zeros(18, np.uint8)], attributes, opset=29)
    with pytest.raises(bridge.BridgeError, match=r"format|shape"):
        bridge.convert(model)
