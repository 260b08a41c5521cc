"""onnxruntime's answers, and data sets that hold them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import numpy_helper

Feeds = dict[str, Any]


def open_session(model: Path, *, optimised: bool = False) -> Any:
    """Unoptimised, onnxruntime runs the file's own nodes, so that is the reference."""
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    )
    return onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])


def answers(session: Any, feeds: Feeds) -> dict[str, Any]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def record_data_sets(model: Path, inputs: Sequence[Feeds]) -> None:
    """Writes a test_data_set_N beside the model for each set of inputs."""
    session = open_session(model)
    for number, feeds in enumerate(inputs):
        folder = model.parent / f"test_data_set_{number}"
        folder.mkdir()
        _write(folder, "input", feeds)
        _write(folder, "output", answers(session, feeds))


def _write(folder: Path, role: str, values: Mapping[str, Any]) -> None:
    for index, (name, value) in enumerate(values.items()):
        encode = (
            numpy_helper.from_array if isinstance(value, np.ndarray) else numpy_helper.from_list
        )
        (folder / f"{role}_{index}.pb").write_bytes(encode(value, name).SerializeToString())
