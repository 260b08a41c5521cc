"""Turns ONNX models into torch.fx modules that feel written by hand, and back."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import BridgeError as BridgeError

if TYPE_CHECKING:
    from .codegen.package import to_source as to_source
    from .conversion import convert as convert
    from .exporting import export as export
    from .inspection import inspect as inspect
    from .module.converted import ConvertedModule as ConvertedModule
    from .module.unfreezing import unfreeze_quantized as unfreeze_quantized
    from .ops.registry import register_op as register_op
    from .ops.tensor.index_checks import checking_indices as checking_indices
    from .optimizing.optimization import optimize as optimize
    from .recovery.loading import load_weights as load_weights
    from .validation.verification import verify as verify

# Loaded on first use, so that importing the package, or asking for --help, does not load torch.
_HOMES = {
    "ConvertedModule": ".module.converted",
    "checking_indices": ".ops.tensor.index_checks",
    "convert": ".conversion",
    "export": ".exporting",
    "inspect": ".inspection",
    "load_weights": ".recovery.loading",
    "optimize": ".optimizing.optimization",
    "register_op": ".ops.registry",
    "to_source": ".codegen.package",
    "unfreeze_quantized": ".module.unfreezing",
    "verify": ".validation.verification",
}

__all__ = ["BridgeError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
