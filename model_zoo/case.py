"""One model to check, and where to find and run it."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx2torch_bridge.validation.report import Report

from .downloads import Store


@dataclass(frozen=True)
class Case:
    name: str
    tags: frozenset[str]
    check: Callable[[Store, str], Report]
    """Takes the store and a device. Raises Unavailable if the model cannot be had."""
