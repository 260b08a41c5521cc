"""Finds the weights in a serialised model, so that the parser need not copy them.

Protobuf would hold a second copy of every weight. This scan descends only into large fields, and
puts a reference to their place in the file where the weights were.
"""

from collections.abc import Iterator

import onnx

_LARGE = 1 << 13
"""Bytes. Anything smaller is left to the parser."""
_DEEPEST = 100
"""Protobuf's own limit on nested messages."""

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# By message, the numbers of the fields that lead to tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# The fields whose bytes are a tensor's memory, with the one element type that they serve.
_PAYLOADS = {9: None, 4: onnx.TensorProto.FLOAT, 10: onnx.TensorProto.DOUBLE}


def without_weights(content: memoryview, location: str) -> bytes:
    """Raises ValueError, or protobuf's DecodeError, if the content is not well formed."""
    return _strip(content, 0, len(content), "model", location, 0)


def _strip(
    content: memoryview, start: int, end: int, kind: str, location: str, depth: int
) -> bytes:
    if depth > _DEEPEST:
        raise ValueError("messages are nested too deeply")
    if kind == "tensor":
        return _strip_tensor(content, start, end, location)
    parts: list[bytes | memoryview] = []
    copied = start
    for number, key_start, body_start, body_end in _byte_fields(content, start, end):
        if body_end - body_start >= _LARGE and (child := _CHILDREN[kind].get(number)):
            body = _strip(content, body_start, body_end, child, location, depth + 1)
            parts += [content[copied:key_start], field_header(number, len(body)), body]
            copied = body_end
    return b"".join([*parts, content[copied:end]])


def _strip_tensor(content: memoryview, start: int, end: int, location: str) -> bytes:
    payloads = [field for field in _byte_fields(content, start, end) if field[0] in _PAYLOADS]
    if len(payloads) == 1:
        number, key_start, body_start, body_end = payloads[0]
        rest = b"".join((content[start:key_start], content[body_end:end]))
        tensor = onnx.TensorProto.FromString(rest)
        is_plain = not tensor.data_location and tensor.data_type != onnx.TensorProto.STRING
        if is_plain and _PAYLOADS[number] in (None, tensor.data_type):
            refer_to(tensor, location, body_start, body_end - body_start)
            return tensor.SerializeToString()
    return bytes(content[start:end])


def refer_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = onnx.TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _byte_fields(content: memoryview, position: int, end: int) -> Iterator[tuple[int, ...]]:
    """Each length-prefixed field: its number, and where its key starts and its body lies."""
    while position < end:
        key_start = position
        key, position = _decode(content, position, end)
        wire_type = key & 7
        if wire_type == _BYTES:
            length, body_start = _decode(content, position, end)
            position = body_start + length
            if position <= end:
                yield key >> 3, key_start, body_start, position
        elif wire_type == _VARINT:
            _, position = _decode(content, position, end)
        elif wire_type in (_FIXED32, _FIXED64):
            position += 4 if wire_type == _FIXED32 else 8
        else:
            raise ValueError("unknown wire type")
        if position > end or key >> 3 == 0:
            raise ValueError("malformed field")


def _decode(content: memoryview, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = content[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise ValueError("malformed varint")


def field_header(number: int, length: int) -> bytes:
    """What stands before the body of a length-prefixed field."""
    return _encode(number << 3 | _BYTES) + _encode(length)


def _encode(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
