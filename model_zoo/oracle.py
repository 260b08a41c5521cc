"""onnxruntime's answers, and data sets that hold them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx2torch_bridge.validation.data_sets import write_data_set
from onnx2torch_bridge.validation.sessions import open_session

Feeds = dict[str, Any]


def answers(session: Any, feeds: Feeds) -> dict[str, Any]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def record_data_sets(model: Path, inputs: Sequence[Feeds]) -> None:
    """Writes a test_data_set_N beside the model for each set of inputs."""
    session = open_session(model)
    for number, feeds in enumerate(inputs):
        write_data_set(model.parent / f"test_data_set_{number}", feeds, answers(session, feeds))
