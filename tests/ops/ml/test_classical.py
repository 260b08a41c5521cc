"""ai.onnx.ml, trees aside."""

import numpy as np
import pytest
import safetensors.torch
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx2torch_bridge as bridge
from tests.helpers import (
    assert_matches_onnxruntime,
    assert_same,
    floats,
    ints,
    node_model,
    run_bridge,
    run_onnxruntime,
)

ML = "ai.onnx.ml"
DTYPES = [np.float32, np.float64, np.int64, np.int32]
KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def model_of(op_type, *inputs, version=1, **attributes):
    outputs = 2 if op_type.endswith("Classifier") else 1
    return node_model(
        op_type, inputs, attributes, outputs=outputs, domain=ML, domains={ML: version}
    )


def check(op_type, *inputs, **attributes):
    assert_matches_onnxruntime(*model_of(op_type, *inputs, **attributes))


def data(*shape, dtype=np.float32):
    return (2 * floats(*shape, seed=5)).astype(dtype)


def numbers(count, seed=0):
    return floats(count, seed=seed).tolist()


def strings(*texts):
    return np.array(texts, object)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3), (3,), (0, 3)])
def test_numeric_preprocessing(dtype, shape):
    x = data(*shape, dtype=dtype)
    check("Scaler", x, offset=numbers(3), scale=numbers(3, 1))
    check("Scaler", x, offset=[0.5], scale=[3.0])
    if x.size:
        for norm in ("MAX", "L1", "L2"):
            check("Normalizer", x, norm=norm)
            check("Normalizer", 0 * x, norm=norm)
        check("ArrayFeatureExtractor", x, ints(2, 0, 2, 1).reshape(2, 2))
        check("FeatureVectorizer", x, x, inputdimensions=[2, 5])
    expected = (x > -0.5).astype(dtype)
    assert_same(run_bridge(*model_of("Binarizer", x, threshold=-0.5)), [expected])


def test_strings_are_extracted():
    check("ArrayFeatureExtractor", strings(["a", "b"], ["c", "d"]), ints(1))


def test_imputer():
    x = np.float32([[np.nan, 1, 0], [2, np.nan, 1]])
    check("Imputer", x, imputed_value_floats=[7.0, 8, 9], replaced_value_float=np.nan)
    check("Imputer", x, imputed_value_floats=[7.0], replaced_value_float=1.0)
    check("Imputer", ints(3, 0, 3), imputed_value_int64s=[7, 8, 9], replaced_value_int64=3)
    with pytest.raises(bridge.BridgeError, match="has 2 values"):
        run_bridge(*model_of("Imputer", x, imputed_value_floats=[7.0, 8]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("post_transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(dtype, post_transform):
    shared = {"coefficients": numbers(12), "intercepts": numbers(3)}
    shared["post_transform"] = post_transform
    check("LinearClassifier", data(6, 4, dtype=dtype), classlabels_ints=[4, 2, 9], **shared)
    check("LinearRegressor", data(6, 4), targets=3, **shared)


@pytest.mark.parametrize("post_transform", ["NONE", "LOGISTIC"])
def test_linear_classifier_with_one_row(post_transform):
    row = {"coefficients": numbers(4), "intercepts": [0.1], "post_transform": post_transform}
    check("LinearClassifier", data(9, 4), classlabels_strings=["no", "yes"], **row)


def test_probit():
    p = np.float32([[0, 1e-4, 0.01, 0.2, 0.5, 0.7, 0.999, 1, 1.5]]).T
    check("LinearRegressor", p, coefficients=[1.0], post_transform="PROBIT")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(kernel, one_class):
    shared = {"kernel_params": [0.1, 0.5, 3], "rho": [0.2], "one_class": one_class}
    vectors = {"n_supports": 5, "support_vectors": numbers(15), "kernel_type": kernel}
    check("SVMRegressor", data(9, 3), coefficients=numbers(5, 1), **vectors, **shared)
    check("SVMRegressor", data(9, 3), coefficients=numbers(3), **shared)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("sizes", [[2, 3], [2, 1, 3, 2]])
@pytest.mark.parametrize("scores", ["raw", "logistic", "probabilities"])
def test_svm_classifier(kernel, sizes, scores):
    classes, vectors = len(sizes), sum(sizes)
    pairs = classes * (classes - 1) // 2
    extra = {
        "logistic": {"post_transform": "LOGISTIC"},
        "probabilities": {"prob_a": numbers(pairs, 3), "prob_b": numbers(pairs, 4)},
    }
    check(
        "SVMClassifier",
        data(20, 3),
        classlabels_ints=list(range(10, 10 + classes)),
        coefficients=numbers(vectors * (classes - 1), 1),
        kernel_params=[0.1, 0.5, 3],
        kernel_type=kernel,
        rho=numbers(pairs, 2),
        support_vectors=numbers(3 * vectors),
        vectors_per_class=sizes,
        **extra.get(scores, {}),
    )


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_svm_classifier_without_vectors(labels):
    model = {"coefficients": numbers(3 * len(labels)), "rho": [0.1], "kernel_params": [0.0, 0, 0]}
    check("SVMClassifier", data(20, 3), classlabels_strings=list(labels), **model)


COLUMNS = {"floats": [0.5, -1.0, 3.0], "int64s": [7, 2**60 + 1, -2], "strings": ["b", "", "é"]}
PROBES = {
    "floats": np.float32([[3, 0.5], [9, -1]]),
    "int64s": ints(2**60, 2**60 + 1, -2, 8),
    "strings": strings("é", "z", ""),
}


@pytest.mark.parametrize("keys", COLUMNS)
@pytest.mark.parametrize("values", COLUMNS)
def test_label_encoder(keys, values):
    table = {f"keys_{keys}": COLUMNS[keys], f"values_{values}": COLUMNS[values]}
    for x in (PROBES[keys], PROBES[keys][:0], PROBES[keys].reshape(-1)[:1].reshape(())):
        check("LabelEncoder", x, version=2, **table)


def test_label_encoder_matches_nan_and_takes_the_last_of_equal_keys():
    keys = numpy_helper.from_array(np.array([0.1, np.nan, 0.1, np.nan]))
    values = numpy_helper.from_array(np.int16([1, 2, 3, 4]))
    x = np.array([0.1, np.nan, np.float32(0.1)])
    case = model_of("LabelEncoder", x, version=4, keys_tensor=keys, values_tensor=values)
    assert_same(run_bridge(*case), [np.int16([3, 4, -1])])


@pytest.mark.parametrize("x", [ints(1, 5, 0, -1), strings("b", "z", "a")])
def test_mapping_both_ways(x):
    default = {"default_int64": 42} if x.dtype == object else {"default_string": "?"}
    check("LabelEncoder", x, classes_strings=["a", "b"], **default)
    check("CategoryMapper", x, cats_strings=["a", "b"], cats_int64s=[5, 1], **default)


def test_one_hot_encoder():
    for dtype in (np.float32, np.float64, np.int64):
        check("OneHotEncoder", data(4, 3, dtype=dtype), cats_int64s=[1, -1, 0])
    check("OneHotEncoder", strings("b", "z"), cats_strings=["a", "b"])
    with pytest.raises(bridge.BridgeError, match="unknown category"):
        run_bridge(*model_of("OneHotEncoder", ints(3), cats_int64s=[1], zeros=0))


@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_zip_map(shape):
    check("ZipMap", data(*shape), classlabels_strings=["a", "b"])
    check("ZipMap", data(*shape), classlabels_int64s=[7, 3])


def map_model(op_type, key_type, value_type, **attributes):
    model, _ = model_of(op_type, data(1), **attributes)
    values = helper.make_tensor_type_proto(value_type, None)
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key_type, values))
    return model


@pytest.mark.parametrize(
    ("value_type", "value"),
    [(TensorProto.FLOAT, 0.1), (TensorProto.DOUBLE, 0.1), (TensorProto.INT64, 2**60 + 1)],
)
def test_dict_vectorizer(value_type, value):
    model = map_model(
        "DictVectorizer", TensorProto.STRING, value_type, string_vocabulary=["a", "b"]
    )
    expected = np.array([[0, value]], helper.tensor_dtype_to_np_dtype(value_type))
    assert torch.equal(bridge.convert(model)({"b": value, "z": value}), torch.from_numpy(expected))


def test_dict_vectorizer_of_strings():
    model = map_model(
        "DictVectorizer", TensorProto.INT64, TensorProto.STRING, int64_vocabulary=[4, 2]
    )
    assert bridge.convert(model)({2: "x"}).tolist() == [["", "x"]]


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("map_form", ["DENSE", "SPARSE"])
def test_cast_map(cast_to, map_form):
    attributes = {"cast_to": cast_to, "map_form": map_form, "max_map": 5}
    model = map_model("CastMap", TensorProto.INT64, TensorProto.FLOAT, **attributes)
    assert_matches_onnxruntime(model, {"in0": {3: -1.75, 1: 2.5}})


@pytest.mark.parametrize(
    ("cast_to", "row"),
    [("TO_FLOAT", [2, -1.75]), ("TO_INT64", [2, -1]), ("TO_STRING", ["2", "-1.75"])],
)
def test_cast_map_of_strings(cast_to, row):
    model = map_model("CastMap", TensorProto.INT64, TensorProto.STRING, cast_to=cast_to)
    assert bridge.convert(model)({3: "-1.75", 1: "2"}).tolist() == [row]


def test_another_fit_s_state_dict_gives_its_answers():
    x = floats(4, 3)
    models = [
        node_model("Scaler", [x], {"offset": [shift] * 3, "scale": [2.0] * 3}, domain="ai.onnx.ml")
        for shift in (1.0, 5.0)
    ]
    module, other = (bridge.convert(model) for model, _ in models)
    module.load_state_dict(safetensors.torch.load(safetensors.torch.save(other.state_dict())))
    assert_same(module(torch.tensor(x)).numpy(), (x - 5) * 2)
    assert_same(run_onnxruntime(bridge.export(module), {"in0": x}), [(x - 5) * 2])
