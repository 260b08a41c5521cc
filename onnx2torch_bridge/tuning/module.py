"""Refuses those pickles in words that say what to do."""

from typing import NoReturn

from ..errors import BridgeError


class OptimizedModule:
    def __new__(cls) -> NoReturn:
        raise BridgeError(
            "This optimized module was pickled by onnx2torch_bridge 0.1.0. Such a pickle is a "
            "cache for one version only: convert or load the model, and optimize again."
        )
