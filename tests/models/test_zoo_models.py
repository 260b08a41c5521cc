"""Models from the hub and the onnx package, against onnxruntime."""

import pytest

from model_zoo.downloads import Store, Unavailable
from model_zoo.suite import select


@pytest.mark.parametrize(
    "case", select(["minilm", "minilm-int8", "piper", "light"]), ids=lambda case: case.name
)
def test_matches_onnxruntime(case, tmp_path):
    try:
        report = case.check(Store(tmp_path), "cpu")
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert report.matches, report
