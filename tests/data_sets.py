"""Writes small folders and archives in the model zoo's layout."""

import tarfile

import onnx
from onnx import helper, numpy_helper

from tests.helpers import floats, make_model

A, B = floats(2, 3), floats(2, 3, seed=1)


def write_data_set(folder, inputs, outputs, number=0):
    """Values are protos, arrays, or (name, array) pairs."""
    data_set = folder / f"test_data_set_{number}"
    data_set.mkdir(parents=True)
    for role, values in (("input", inputs), ("output", outputs)):
        for index, value in enumerate(values):
            name, value = value if isinstance(value, tuple) else ("", value)
            proto = numpy_helper.from_array(value, name) if hasattr(value, "dtype") else value
            (data_set / f"{role}_{index}.pb").write_bytes(proto.SerializeToString())


def subtraction(folder, inputs=(A, B), outputs=(A - B,), file="model.onnx", output="y"):
    write_data_set(folder, inputs, outputs)
    node = helper.make_node("Sub", ["a", "b"], [output])
    onnx.save(make_model([node], {"a": A, "b": B}, [output]), folder / file)
    return folder


def pack(folder, archive):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as members:
        members.add(folder, folder.name)
    return archive


def parsed(inputs, body, outputs="y"):
    """A model from ONNX's text syntax."""
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
