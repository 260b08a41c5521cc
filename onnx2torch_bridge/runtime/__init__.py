"""onnxruntime's Python API on PyTorch. `api.py` lists the names."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .installing import API_VERSION
from .installing import install as install
from .installing import uninstall as uninstall

if TYPE_CHECKING:
    from .api import *  # noqa: F403

__version__ = version = API_VERSION
package_name = "onnxruntime"
cuda_version = ""  # Programs load the CUDA libraries that this names, and torch has its own.

_TOOLS = ("backend", "datasets", "quantization", "tools", "transformers")


def __getattr__(name: str) -> Any:
    """Every process under `exec` imports this package, so torch loads only on first use."""
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    if name == "capi":
        return import_module(".capi", __name__)
    if name in _TOOLS and sys.modules.get("onnxruntime") is sys.modules[__name__]:
        # `from onnxruntime import quantization` would look for it under this package's name.
        try:
            return import_module(f"onnxruntime.{name}")
        except ImportError as error:
            raise AttributeError(str(error)) from error
    if not name.startswith("_") and hasattr(api := import_module(".api", __name__), name):
        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    api = [name for name in dir(import_module(".api", __name__)) if not name.startswith("_")]
    return [*api, "__version__", "cuda_version", "install", "package_name", "uninstall", "version"]
