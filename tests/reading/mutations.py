"""Seeded damage to small valid models."""

import functools
import random
import warnings

import onnx
from onnx.backend.test.loader import load_model_tests

INTEGERS = [0, 1, -1, 2, 3, -7, 8, 27, 100, 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 1e30, float("nan"), float("inf")]


@functools.cache
def valid_models():
    """The standard's cases. Every second copy has its inputs, but for the first, as weights."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    models = []
    for case in cases:
        if len(case.model.graph.node) < 30 and case.model.ByteSize() < 20_000:
            models += [case.model.SerializeToString(), _with_weights(case).SerializeToString()]
    return models


def _with_weights(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for value, array in list(zip(model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if hasattr(array, "dtype") and array.size < 5000:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return model


def mutant(seed):
    rng = random.Random(seed)
    content = rng.choice(valid_models())
    return _damage_bytes(content, rng) if rng.random() < 0.3 else _damage_fields(content, rng)


def _damage_bytes(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 1, 0, 4])] = [rng.randrange(256)]
    return bytes(data)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from _messages(child)


def _damage_fields(content, rng):
    model = onnx.ModelProto.FromString(content)
    nodes = [m for m in _messages(model) if isinstance(m, onnx.NodeProto)]
    names = ["", *(text for node in nodes for text in (node.op_type, *node.input, *node.output))]
    for _ in range(rng.randint(1, 2)):
        pool = list(_messages(model))
        kind = rng.choice([onnx.AttributeProto, onnx.TensorProto, onnx.NodeProto, object, object])
        message = rng.choice([m for m in pool if isinstance(m, kind)] or pool)
        if message.ListFields():
            _damage(message, *rng.choice(message.ListFields()), names, rng)
    return model.SerializeToString()


def _damage(message, field, value, names, rng):
    if field.message_type:
        new = None
    elif field.type == field.TYPE_BYTES:
        old = value[0] if field.is_repeated else value
        new = rng.choice([rng.randbytes(len(old)), b"\xff" * len(old), bytes(len(old)), old[1:]])
    else:
        choices = {field.TYPE_STRING: names, field.TYPE_FLOAT: FLOATS, field.TYPE_DOUBLE: FLOATS}
        new = rng.choice(choices.get(field.type, INTEGERS))
    try:
        if not field.is_repeated:
            if new is None or rng.random() < 0.1:
                message.ClearField(field.name)
            else:
                setattr(message, field.name, new)
        elif (chance := rng.random()) < 0.25:
            value.append(value[rng.randrange(len(value))])
        elif new is None or chance < 0.5:
            del value[rng.randrange(len(value))]
        else:
            value[rng.randrange(len(value))] = new
    except ValueError:  # The number is out of the field's range.
        message.ClearField(field.name)
