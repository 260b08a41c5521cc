"""scikit-learn pipelines, through skl2onnx."""

from pathlib import Path

import numpy as np
import onnx

from ..oracle import Feeds

REVIEWS = {
    "A warm, funny film with a fine cast.": "good",
    "The plot is thin and the jokes fall flat.": "bad",
    "Fine acting, and a plot that holds to the end": "good",
    "Two dull hours; the cast looks bored.": "bad",
    "It opens on Friday, and runs for two hours.": "neither",
    "The film was shot in Lisbon in 2019.": "neither",
}
UNSEEN_REVIEWS = ["A FINE cast, a thin plot.", "dull, dull, dull", "Shot on Friday in Zürich", "?"]


def forest(model: Path) -> list[Feeds]:
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    pixels, digits = load_digits(return_X_y=True)
    pixels = pixels.astype(np.float32)
    pipeline = make_pipeline(StandardScaler(), RandomForestClassifier(50, random_state=0))
    pipeline.fit(pixels[:1500], digits[:1500])
    onnx.save(to_onnx(pipeline, pixels[:1]), model)
    return [{"X": pixels[1500:]}]


def tfidf(model: Path) -> list[Feeds]:
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), LogisticRegression(C=100))
    pipeline.fit(list(REVIEWS), list(REVIEWS.values()))
    types = [("text", StringTensorType([None, 1]))]
    options = {TfidfVectorizer: {"locale": "C"}}
    onnx.save(to_onnx(pipeline, initial_types=types, options=options), model)
    return [{"text": np.array([*REVIEWS, *UNSEEN_REVIEWS], object)[:, None]}]
