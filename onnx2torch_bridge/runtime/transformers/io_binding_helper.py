"""Translates the text of a NodeArg's type to numpy's, torch's and ONNX's types."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from ...ops import dtypes
from ..description import NodeArg
from ..element_types import NUMPY_DTYPES, tensor_type_text
from ..session import InferenceSession

_ONNX = {tensor_type_text(kind): kind for kind in (*dtypes.NATIVE, *dtypes.CARRIERS, dtypes.STRING)}
_TORCH = {tensor_type_text(kind): dtype for kind, dtype in dtypes.NATIVE.items()}
_NUMPY = {
    tensor_type_text(kind): bool if dtype == np.bool_ else dtype.type
    for kind, dtype in NUMPY_DTYPES.items()
}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> Any:
        return _look_up(_types(ort_session.get_inputs()), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> Any:
        return _look_up(_types(ort_session.get_outputs()), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _look_up(_NUMPY, ort_type)

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _look_up(_TORCH, ort_type)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> Any:
        return _look_up(_ONNX, ort_type)

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _look_up({kind: _TORCH[text] for text, kind in _NUMPY.items()}, numpy_type)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: torch.dtype) -> Any:
        return _look_up({_TORCH[text]: kind for text, kind in _NUMPY.items()}, torch_type)

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _session_types(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _session_types(ort_session, TypeHelper.ort_type_to_torch_type)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _session_types(ort_session, TypeHelper.ort_type_to_onnx_type)


def _look_up(table: Mapping[Any, Any], key: Any) -> Any:
    if key not in table:
        raise ValueError(f"{key!r} is none of {list(table)}.")
    return table[key]


def _types(arguments: Iterable[NodeArg]) -> dict[str, str]:
    return {each.name: each.type for each in arguments}


def _session_types(session: InferenceSession, translate: Callable[[str], Any]) -> dict[str, Any]:
    arguments = [*session.get_inputs(), *session.get_outputs()]
    return {each.name: translate(each.type) for each in arguments}
