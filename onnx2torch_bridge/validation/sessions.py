"""Opens models in onnxruntime, which judges results and is not always installed."""

from pathlib import Path
from typing import Any

import onnx

from ..errors import UnsupportedError


def require_onnxruntime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError("This needs onnxruntime: pip install onnxruntime.") from error
    return onnxruntime


def open_session(model: Path | onnx.ModelProto, *, optimised: bool = False) -> Any:
    """Unoptimised, onnxruntime runs the file's own nodes, so that is the reference."""
    onnxruntime = require_onnxruntime()
    levels = onnxruntime.GraphOptimizationLevel
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.graph_optimization_level = (
        levels.ORT_ENABLE_ALL if optimised else levels.ORT_DISABLE_ALL
    )
    source = str(model) if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(
        source, options, ["CPUExecutionProvider"], enable_fallback=0
    )
