"""Real files, as skl2onnx writes them."""

import numpy as np
import pytest

from tests.helpers import assert_matches_onnxruntime, floats

skl2onnx = pytest.importorskip("skl2onnx")
ensemble, linear_model, pipeline, preprocessing, svm, text = (
    pytest.importorskip(f"sklearn.{name}")
    for name in (
        *("ensemble", "linear_model", "pipeline", "preprocessing", "svm"),
        "feature_extraction.text",
    )
)

X, UNSEEN = floats(90, 4), floats(200, 4, seed=1)
SCORE = X[:, 0] + X[:, 1] * X[:, 2]

CLASSIFIERS = {
    "forest": lambda: ensemble.RandomForestClassifier(10, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
    "svc": lambda: svm.SVC(probability=True, random_state=0),
    "scaled logistic": lambda: pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression()
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("labels", [[3, 8], ["low", "middle", "high"]], ids=["two", "three"])
def test_classifiers(name, labels):
    y = np.array(labels)[np.digitize(SCORE, [-0.3, 0.5][: len(labels) - 1])]
    model = skl2onnx.to_onnx(CLASSIFIERS[name]().fit(X, y), X[:1])
    assert_matches_onnxruntime(model, {"X": UNSEEN})


def test_text_pipeline():
    corpus = np.array(["The cat sat", "A dog, the DOG!", "cats and dogs", "the café cat"], object)
    steps = text.TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression()
    fitted = pipeline.make_pipeline(*steps).fit(corpus, [0, 1, 1, 0])
    options = {text.TfidfVectorizer: {"locale": "C"}}
    kind = skl2onnx.common.data_types.StringTensorType([None])
    model = skl2onnx.to_onnx(fitted, initial_types=[("X", kind)], options=options)
    assert_matches_onnxruntime(model, {"X": np.append(corpus, ["the cat and the dog", "?"])})
