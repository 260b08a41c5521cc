"""onnxruntime, as the reference that a model is compared with."""

import ctypes
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from ..errors import NodeError, UnsupportedError, brief
from ..ir_tools.cleanup import remove_unused_nodes
from ..ir_tools.editing import input_at, subgraphs, walk
from ..onnx_export.files import save, to_proto
from ..ops.registry import built_in
from ..passes.inlining import inline_functions
from ..passes.interface import keep_weights_out_of_inputs
from ..passes.samples import Feeds
from ..reading.sources import Source, read_model
from .saturation import avoid_saturation, saturating_nodes
from .sessions import open_session, require_onnxruntime

# onnxruntime's messages start with a status code, and quote its source files and C++ signatures.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:|Status Message: "
    r"|Non-zero status code returned |\S+\.(cc|h):\d+ (.*?\)( const)?( \[with .*?\])? |\w+ )?"
)
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float\de\w+|u?int[24])\)", re.IGNORECASE)


def read_flat(source: Source) -> ir.Model:
    """The file's own nodes, with functions inlined, and without what no output needs."""
    model = read_model(source)
    inline_functions(model)
    keep_weights_out_of_inputs(model.graph)
    remove_unused_nodes(model.graph)
    model.ir_version = max(model.ir_version, 4)  # Before 4, weights had to be inputs too.
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # It may be stale, which onnxruntime would refuse.
    return model


def is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout":
        if (training := input_at(node, 2)) is None:
            return False
        fixed = ir.convenience.get_const_tensor(training)
        return fixed is None or bool(fixed.numpy().any())
    if getattr(built_in().get((node.domain, node.op_type)), "random", False):
        return True
    return any(is_random(inner) for graph in subgraphs(node) for inner in graph)


def dependents(graph: ir.Graph, is_source: Callable[[ir.Node], bool]) -> set[ir.Value]:
    """The main graph's values that such a node, at any depth, has a part in."""
    found: set[ir.Value] = set()
    for node in graph:
        inside = [node, *(inner for body in subgraphs(node) for inner in walk(body))]
        if any(is_source(each) or not found.isdisjoint(each.inputs) for each in inside):
            found.update(node.outputs)
    return found


def own_error(nodes: Iterable[ir.Node]) -> float:
    """The absolute error that onnxruntime leaves in these nodes' results, however small they are.

    Its Sigmoid is 0.5 plus a polynomial, so near 0 it keeps no more digits than near 1.
    """
    has_sigmoid = any(
        node.op_type == "Sigmoid" or any(map(own_error, subgraphs(node))) for node in nodes
    )
    return 2.0**-22 if has_sigmoid else 0.0


class Reference:
    """Runs the file's nodes as they stand, unless it is told to optimise them."""

    def __init__(self, model: Path | onnx.ModelProto, *, optimised: bool = False) -> None:
        require_onnxruntime()
        try:
            self._session = open_session(model, optimised=optimised)
        except Exception as error:  # Its error types share no base.
            raise UnsupportedError(
                f"onnxruntime cannot load the model, so there is nothing to compare with but test "
                f"data sets: {_reason(error)}"
            ) from error

    def run(self, feeds: Feeds) -> dict[str, Any]:
        outputs = self._session.get_outputs()
        names = [output.name for output in outputs]
        try:
            if any(_NOT_IN_NUMPY.fullmatch(output.type) for output in outputs):
                held = {name: _to_ort_value(value) for name, value in feeds.items()}
                results = list(map(_from_ort_value, self._session.run_with_ort_values(names, held)))
            else:
                given = {n: _to_ort_value(v) if _is_foreign(v) else v for n, v in feeds.items()}
                results = self._session.run(names, given)
            return dict(zip(names, results, strict=True))
        except Exception as error:
            raise NodeError(f"onnxruntime failed: {_reason(error)}") from error

    def output_types(self) -> dict[str, onnx.TypeProto]:
        return {output.name: _parse_type(output.type) for output in self._session.get_outputs()}


@contextmanager
def whole_reference(
    model: ir.Model, also: Sequence[str] = (), *, optimised: bool = False
) -> Iterator[Reference]:
    """`also` names values to give besides the outputs."""
    copy = model.clone()
    copy.graph.outputs.extend(v for node in copy.graph for v in node.outputs if v.name in also)
    avoid_saturation(copy.graph)
    # Written again, so that onnxruntime opens no path that the file names.
    with tempfile.TemporaryDirectory(prefix="onnx2torch-bridge-") as scratch:
        save(copy, Path(scratch, "model.onnx"))
        yield Reference(Path(scratch, "model.onnx"), optimised=optimised)


def region_reference(proto: onnx.ModelProto) -> Reference:
    model = read_model(proto)
    if not saturating_nodes(model.graph):
        return Reference(proto)
    avoid_saturation(model.graph)
    return Reference(to_proto(model))


def _is_foreign(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ != "numpy"


def _to_ort_value(array: NDArray[Any]) -> Any:
    """By way of its bytes, since onnxruntime takes no arrays of bfloat16 or narrower types."""
    tensor = ir.Tensor(array)
    value = require_onnxruntime().OrtValue.ortvalue_from_shape_and_type(
        array.shape, int(tensor.dtype)
    )
    content = tensor.tobytes()
    ctypes.memmove(value.data_ptr(), content, min(len(content), value.tensor_size_in_bytes()))
    return value


def _from_ort_value(value: Any) -> NDArray[Any]:
    if not _NOT_IN_NUMPY.fullmatch(value.data_type()):
        return np.array(value.numpy())
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=content)
    return numpy_helper.to_array(tensor)


def _reason(error: Exception) -> str:
    return brief(Exception(_NOISE.sub("", str(error)[:2000])))


def _parse_type(text: str) -> onnx.TypeProto:
    """From a form such as "seq(map(int64,tensor(float)))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_parse_type(inner))
    element, _, value = inner.partition(",")
    element_type = onnx.TensorProto.DataType.Value(element.upper())
    if kind == "map":
        return helper.make_map_type_proto(element_type, _parse_type(value))
    return helper.make_tensor_type_proto(element_type, None)
