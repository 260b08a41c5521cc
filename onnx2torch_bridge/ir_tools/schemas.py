"""Cached look-ups in onnx's operator schemas."""

from functools import lru_cache
from typing import Any

import onnx
from onnx.defs import OpSchema

NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The newest opsets that the operators were written against."""

REQUIRED = OpSchema.FormalParameterOption.Single
OPTIONAL = OpSchema.FormalParameterOption.Optional


def newest_usable_opset() -> int:
    return min(NEWEST_OPSETS[""], onnx.defs.onnx_opset_version())


@lru_cache(maxsize=4096)
def schema_at(domain: str, op_type: str, opset: int) -> OpSchema | None:
    if domain not in NEWEST_OPSETS or not 0 < opset <= NEWEST_OPSETS[domain]:
        return None
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def newest_schema(domain: str, op_type: str) -> OpSchema | None:
    return schema_at(domain, op_type, NEWEST_OPSETS.get(domain, 0))


@lru_cache(maxsize=4096)
def attribute_types(schema: OpSchema) -> dict[str, int]:
    return {name: int(formal.type) for name, formal in schema.attributes.items()}  # type: ignore[call-overload]


@lru_cache(maxsize=4096)
def attribute_defaults(schema: OpSchema) -> dict[str, Any]:
    return {
        name: _decoded(onnx.helper.get_attribute_value(formal.default_value))
        for name, formal in schema.attributes.items()
        if formal.default_value.name
    }


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decoded, value))
    return value.decode() if isinstance(value, bytes) else value
