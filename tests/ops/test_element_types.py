"""Operators that only move elements move those of every type as they move floats."""

import numpy as np
import pytest

from tests.helpers import assert_same, ints, node_model, run_onnxruntime
from tests.ops.structure_cases import CLASSIC, NARROW, counting, retyped, run

X = counting(2, 4, 2, 2)
SCALAR = counting()
ALL = [*CLASSIC, *NARROW]

# The float32 inputs hold the elements.
MOVES = [
    ("Identity", [X], {}, 1, ALL),
    ("Flatten", [X], {"axis": 2}, 1, ALL),
    ("Reshape", [X, ints(0, -1, 2)], {}, 1, ALL),
    ("Transpose", [X], {"perm": [2, 0, 3, 1]}, 1, ALL),
    ("Transpose", [SCALAR], {}, 1, [object]),
    ("Squeeze", [X[:1, :1, 0, 0], ints(0, -1)], {}, 1, ALL),
    ("Unsqueeze", [SCALAR, ints(-1, 0)], {}, 1, ALL),
    ("Concat", [X, X[:, :0], X[:, 1:]], {"axis": 1}, 1, CLASSIC),
    ("Split", [X, ints(1, 0, 3)], {"axis": 1}, 3, CLASSIC),
    ("Slice", [X, ints(3, 1), ints(0, 9), ints(1, -1), ints(-2, 1)], {}, 1, CLASSIC),
    ("Expand", [X[:, :1], ints(2, 1, 3, 1, 2)], {}, 1, CLASSIC),
    ("Tile", [X, ints(1, 2, 1, 3)], {}, 1, CLASSIC),
    ("DepthToSpace", [X], {"blocksize": 2, "mode": "CRD"}, 1, CLASSIC),
    ("SpaceToDepth", [X], {"blocksize": 2}, 1, CLASSIC),
    ("ReverseSequence", [X, ints(3, 0)], {"batch_axis": 0, "time_axis": 1}, 1, CLASSIC),
    ("Trilu", [X, np.int64(1)], {}, 1, CLASSIC),
    ("Gather", [X, ints(-1, 0, 2)], {"axis": 1}, 1, CLASSIC),
    ("Gather", [counting(3), np.int64(-1)], {}, 1, CLASSIC),
    ("GatherElements", [counting(3), ints(-1, 0)], {}, 1, CLASSIC),
    ("GatherND", [X, ints(1, -1)], {}, 1, CLASSIC),
    ("Compress", [X, np.array([False, True, True])], {"axis": 1}, 1, CLASSIC),
    ("OneHot", [ints(1, -1, 5), np.int64(3), counting(2)], {}, 1, CLASSIC),
    ("ScatterElements", [counting(4), ints(-1, 1), counting(2) + 6], {}, 1, CLASSIC),
    ("ScatterND", [counting(3, 2), ints(-1), counting(2) + 8], {}, 1, CLASSIC),
    ("TensorScatter", [X, X[:, 1:3] + 1, ints(2, 0)], {"axis": 1}, 1, ALL),
    ("SplitToSequence", [X], {"axis": 1, "keepdims": 0}, 1, CLASSIC),
]


def _as(value, dtype):
    if isinstance(value, list):
        return [_as(item, dtype) for item in value]
    if value.dtype != np.float32:
        return value
    return retyped(np.asarray(value % 3 if dtype in (np.bool_, *NARROW) else value), dtype)


@pytest.mark.parametrize("case", MOVES, ids=[case[0] for case in MOVES])
def test_moves_every_type(case):
    op_type, inputs, attributes, outputs, types = case
    options = {"outputs": outputs, "opset": 24}
    expected = run_onnxruntime(*node_model(op_type, inputs, attributes, **options))
    for dtype in types:
        assert_same(run(op_type, _as(inputs, dtype), attributes, **options), _as(expected, dtype))
