"""The operator classes against the installed onnx's schemas."""

import dataclasses
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx2torch_bridge.ir_tools.schemas import attribute_defaults, newest_schema
from onnx2torch_bridge.ops.base import CONTEXT_KEYWORDS
from onnx2torch_bridge.ops.registry import built_in, convention
from onnx2torch_bridge.passes.support import is_known_operator

REVIEWED = tomllib.loads((Path(__file__).parent / "reviewed_schemas.toml").read_text())
GRADIENT = ("ai.onnx.preview.training", "Gradient")  # passes/gradients.py gives it a body first.
WITH_SCHEMA = {key: cls for key, cls in built_in().items() if newest_schema(*key)}


def test_every_schema_version_has_been_reviewed():
    new = [
        (schema.domain, schema.name, schema.since_version)
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.since_version not in REVIEWED[schema.domain or "ai.onnx"].get(schema.name, ())
    ]
    assert not new, "read each against its class and adapters, then add it to the list"


def test_every_operator_of_the_standard_is_translated():
    keys = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas_with_history()}
    assert not [key for key in sorted(keys) if not is_known_operator(*key) and key != GRADIENT]


@pytest.mark.parametrize("key", WITH_SCHEMA, ids=[name for _, name in WITH_SCHEMA])
def test_the_signature_is_the_spec(key):
    cls, schema = WITH_SCHEMA[key], newest_schema(*key)
    fields = {field.name.rstrip("_"): field for field in dataclasses.fields(cls)}
    assert set(schema.attributes) <= fields.keys()
    for name, default in attribute_defaults(schema).items():
        ours = fields[name].default
        if isinstance(default, float):
            ours, default = np.float32(ours), np.float32(default)
        assert ours == default, name
    takes = convention(cls)
    assert takes.variadic or len(takes.slots) == len(schema.inputs)
    if schema.since_version == REVIEWED[key[0] or "ai.onnx"][key[1]][-1]:
        assert fields.keys() - CONTEXT_KEYWORDS - set(schema.attributes) <= {"body"}
