"""Tells a file's form by its content, whatever its name, and parses it."""

import re
import warnings

import onnx
from google.protobuf.message import DecodeError

from ..errors import InvalidModelError, brief
from .storage import Storage
from .wire_format import without_weights

_HEAD = 512
_LARGEST_GUESSED = 1 << 26
"""Bytes. A larger file is not copied just to tell what else it is."""
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_LOOKALIKES = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)": "a web page. Download the raw file",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    rb"\x1f\x8b": "a gzip archive. Unpack it first",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint",
    rb"\x93NUMPY": "a numpy array",
    rb'(?s).{4}\x00{4}\{"': "a safetensors file, which holds weights and no graph",
    rb"(?s).{4}ORTM": "in onnxruntime's own .ort format",
}


def parse(
    content: memoryview, name: str, storage: Storage, *, is_mapped: bool = False
) -> onnx.ModelProto:
    head = bytes(content[:_HEAD])
    if not head:
        raise InvalidModelError(f"{name} is empty.")
    for pattern, kind in _LOOKALIKES.items():
        if re.match(pattern, head):
            raise InvalidModelError(f"{name} is not an ONNX model: it is {kind}.")
    if not _CONTROL_BYTES.search(head):
        return _parse_text(bytes(content), name)
    try:
        location = storage.embed(content, may_stay_mapped=is_mapped)
        model = onnx.ModelProto.FromString(without_weights(content, location))
        if model.HasField("graph"):
            return model
        problem = "it has no graph, so it is truncated or of another format"
    except (DecodeError, ValueError):
        problem = "it is truncated, damaged or of another format"
    if len(content) <= _LARGEST_GUESSED and _is_tensor(content):
        problem = "it is a single tensor, as in a test data set"
    raise InvalidModelError(f"{name} is not an ONNX model: {problem}.")


def _is_tensor(content: memoryview) -> bool:
    try:
        tensor = onnx.TensorProto.FromString(bytes(content))
    except DecodeError:
        return False
    return tensor.data_type in onnx.helper.get_all_tensor_dtypes()


def _parse_text(content: bytes, name: str) -> onnx.ModelProto:
    try:
        text = content.decode("utf-8-sig").lstrip()
        form = {"{": "json", "<": "onnxtxt"}.get(text[:1], "textproto")
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own syntax experimental.
            return onnx.load_model_from_string(text, format=form)
    except Exception as error:  # Each of the three parsers has errors of its own.
        raise InvalidModelError(
            f"{name} is text, but not an ONNX model in any of its text forms: {brief(error)}"
        ) from error
