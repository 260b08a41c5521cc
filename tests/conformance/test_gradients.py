"""gradcheck over the operator table, in float64, on the inputs of the standard's cases."""

import warnings
from collections import defaultdict
from functools import cache

import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.base import BRIDGE, Slot
from onnx2torch_bridge.ops.registry import built_in, convention
from onnx2torch_bridge.reading.arrays import torch_inputs
from tests.conformance.gradient_cases import extra_cases
from tests.conformance.suite import EXPECTED_FAILURES

NOT_DIFFERENTIABLE = {
    "it gives only integers, booleans or strings": """
        And ArgMax ArgMin BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CategoryMapper Equal
        Greater GreaterOrEqual ImageDecoder IsInf IsNaN Less LessOrEqual NonMaxSuppression NonZero
        Not OptionalHasElement Or RegexFullMatch SequenceLength StringConcat
        StringNormalizer StringSplit Tokenizer Xor""",
    "it is a step function": """
        Binarizer Ceil Floor Hardmax LabelEncoder OneHot OneHotEncoder Round Sign TfIdfVectorizer
        TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""",
    "it makes values from sizes and settings alone": """
        BlackmanWindow ConstantOfShape EyeLike HammingWindow HannWindow MelWeightMatrix Range""",
    "it draws at random": """
        Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike""",
    "maps hold Python numbers": "CastMap DictVectorizer ZipMap",
    "it works on bits": "BitCast Pack Unpack",
    # QuantizeLinear and DequantizeLinear in a pair do train: see test_training.py.
    "it takes or makes quantised values": """
        ConvInteger DequantizeLinear DequantizePacked DynamicQuantizeLinear DynamicQuantizeLSTM
        DynamicQuantizeMatMul GatherBlockQuantized MatMulInteger MatMulIntegerToFloat QAttention
        QGemm QLinearAdd QLinearAveragePool QLinearConcat QLinearConv QLinearGlobalAveragePool
        QLinearLeakyRelu QLinearMatMul QLinearMul QLinearReduceMean QLinearSigmoid QLinearSoftmax
        QLinearWhere QuantizeLinear""",
}
REASONS = {name: why for why, names in NOT_DIFFERENTIABLE.items() for name in names.split()}
SHIFTS = {"Acosh": 1}
"""Into the domain, where a case lies on its edge."""
OPERATORS = sorted(key for key in built_in() if key[0] != BRIDGE)


@cache
def cases():
    """By operator, its models and their inputs."""
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        standard = load_model_tests(kind="node")
    for case in standard:
        nodes = [node for node in case.model.graph.node if node.op_type != "Constant"]
        if len(nodes) == 1 and "_expanded" not in case.name and case.name not in EXPECTED_FAILURES:
            feeds = [as_array(value) for value in case.data_sets[0][0]]
            found[nodes[0].domain, nodes[0].op_type].append((case.name, case.model, feeds))
    for index, (model, feeds) in enumerate(extra_cases()):
        for key in operators_in(model.graph):
            found[key].append((f"extra case {index}", model, feeds))
    return found


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def operators_in(graph):
    inner = [operators_in(a.g) for node in graph.node for a in node.attribute if a.HasField("g")]
    return {(node.domain, node.op_type) for node in graph.node}.union(*inner)


def in_float64(model):
    """Some operators round to the type that an attribute names, whatever their input's."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for node in model.graph.node:
        keywords = convention(
            built_in().get((node.domain, node.op_type), torch.nn.Identity)
        ).keywords
        for name in keywords & {"stash_type", "softmax_precision"}:
            kept = [given for given in node.attribute if given.name != name]
            del node.attribute[:]
            node.attribute.extend([*kept, helper.make_attribute(name, TensorProto.DOUBLE)])
    return model


def settings_of(model):
    """The inputs that say how to compute, such as scales, and are never trained."""
    return {
        name
        for node in model.graph.node
        if (cls := built_in().get((node.domain, node.op_type)))
        for index, name in enumerate(node.input)
        if convention(cls).slot(index) is not Slot.TENSOR
    }


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1


def has_checked_gradient(op_type, model, feeds):
    """Whether a gradient flows. Raises if it is wrong, also by being absent."""
    module = bridge.convert(in_float64(model)).double()
    inputs = torch_inputs(bridge.inspect(model).signature, feeds, torch.device("cpu"))
    leaves, tree = tree_flatten(inputs)
    names = [name for name, value in inputs.items() for _ in tree_leaves(value)]
    fixed = settings_of(model)
    varied = [i for i, leaf in enumerate(leaves) if is_float(leaf) and names[i] not in fixed]
    varied = [index for index in varied if leaves[index].isfinite().all()]
    leaves = [leaf.double() if is_float(leaf) else leaf for leaf in leaves]

    def joined_outputs(*tensors):
        given = dict(enumerate(leaves)) | dict(zip(varied, tensors, strict=True))
        # A copy starts seeded operators anew.
        runner = bridge.convert(model).double() if is_random else module
        with torch.random.fork_rng(devices=[]):
            results = tree_leaves(runner(*tree_unflatten(given.values(), tree).values()))
        # As one tensor, since gradcheck passes over an output that has no gradient.
        flat = [result.double().flatten() for result in results if is_float(result)]
        joined = torch.cat([torch.zeros(1, dtype=torch.float64), *flat])
        return joined[joined.isfinite()]

    is_random = any(getattr(each, "random", False) for each in module.modules())
    points = [off_the_kinks(leaves[index] + SHIFTS.get(op_type, 0)) for index in varied]
    if not points:
        return False
    if op_type not in REASONS:
        torch.autograd.gradcheck(joined_outputs, points, fast_mode=True, atol=1e-7, rtol=1e-4)
    outputs = joined_outputs(*points)
    if not outputs.requires_grad:
        return False
    gradients = torch.autograd.grad(outputs, points, torch.rand_like(outputs), allow_unused=True)
    return any(gradient is not None and gradient.any() for gradient in gradients)


def off_the_kinks(x):
    """The cases are full of ties, zeros and integers, where many operators have no derivative."""
    x = x.clamp(-1e3, 1e3)
    return (
        x * (0.99 - 0.02 * torch.rand_like(x)) + 0.002 * (1 + torch.rand_like(x))
    ).requires_grad_()


@pytest.mark.parametrize("key", OPERATORS, ids=lambda key: ".".join(filter(None, key)))
def test_gradient(key):
    flows = []
    for name, model, feeds in cases()[key]:
        try:
            flows.append(has_checked_gradient(key[1], model, feeds))
        except Exception as error:
            error.add_note(f"In {name}.")
            raise
    assert any(flows) != (key[1] in REASONS), REASONS.get(key[1], "no gradient flows")


def test_every_reason_names_an_operator():
    assert REASONS.keys() <= {name for _, name in OPERATORS}
