"""Models from the hub and the onnx package, against onnxruntime."""

import pytest

from model_zoo.downloads import Store, Unavailable
from model_zoo.suite import select

HEAVY = ("light-vgg19", "light-zfnet512", "light-bvlc-alexnet")
CASES = [
    pytest.param(case, id=case.name, marks=[pytest.mark.exhaustive] * (case.name in HEAVY))
    for case in select(["minilm", "minilm-int8", "piper", "light"])
]


@pytest.mark.parametrize("case", CASES)
def test_matches_onnxruntime(case, tmp_path):
    try:
        report = case.check(Store(tmp_path), "cpu")
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert report.matches, report
