"""Opens models in onnxruntime, which judges results and is not always installed."""

from pathlib import Path
from typing import Any

import onnx

from ..errors import UnsupportedError
from ..runtime.installing import suspended


def require_onnxruntime() -> Any:
    """The real one, also after `runtime.install`: a comparison with ourselves always passes."""
    try:
        with suspended():
            import onnxruntime
    except ImportError as error:
        raise UnsupportedError("This needs onnxruntime: pip install onnxruntime.") from error
    if any(map(_is_ours, getattr(onnxruntime.InferenceSession, "__mro__", ()))):
        raise UnsupportedError(
            "This needs the real onnxruntime, but that name leads to onnx2torch_bridge.runtime. "
            "Put the runtime in its place with runtime.install(), which keeps the real one at hand."
        )
    return onnxruntime


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == __name__.partition(".")[0]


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
