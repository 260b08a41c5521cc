from itertools import product

import numpy as np
import pytest

import onnx2torch_bridge as bridge
from tests.helpers import assert_same, floats, ints, node_model
from tests.ops.math_support import check, element_types, run, values

LOSSES = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]


@pytest.mark.parametrize("op_type", LOSSES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss(op_type, reduction):
    rng = np.random.default_rng(0)
    for extra, ignored, is_weighted in product([(), (2, 3)], [None, 1, -1], [False, True]):
        target = rng.integers(-1 if ignored == -1 else 0, 4, (5, *extra))
        weight = np.abs(floats(4, seed=1)) if is_weighted else None
        attributes = {"reduction": reduction, "ignore_index": ignored}
        check(op_type, floats(5, 4, *extra), target, weight, **attributes)


@pytest.mark.parametrize("op_type", LOSSES)
def test_types(op_type):
    for dtype in element_types(op_type):
        check(
            op_type, values((3, 4), dtype), np.int32([0, 3, 1]), outputs=1 + LOSSES.index(op_type)
        )


def test_ignored_targets_add_nothing():
    log_prob = np.float32([[-np.inf, -1], [-3, -2]])
    assert_same(run(LOSSES[0], log_prob, ints(7, 1), ignore_index=7), np.float32(2))


@pytest.mark.parametrize("op_type", LOSSES)
def test_no_class_is_ignored_unasked(op_type):
    with pytest.raises(bridge.BridgeError, match="the_node"):
        run(op_type, floats(2, 3), ints(0, -100))


def test_class_weights_do_not_train():
    model, _ = node_model(LOSSES[0], [floats(2, 3), ints(0, 1), floats(3)], constant=[2])
    module = bridge.convert(model)
    assert not list(module.parameters())
    assert len(module.state_dict()) == 1
