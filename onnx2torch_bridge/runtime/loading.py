"""Converts and optimizes a model as its SessionOptions ask, and fails as onnxruntime would."""

import gc
import os
from functools import cache, partial
from pathlib import Path

import onnx
import onnx_ir as ir
import torch

from ..atomic import drafting
from ..conversion import convert, converting
from ..errors import InvalidModelError, UnsupportedError
from ..optimizing.module import OptimizedModule
from ..optimizing.optimization import optimize
from ..optimizing.weights import sparing_memory
from ..reading.formats import parse
from ..reading.protos import restore_maps
from ..reading.sources import Source, local_path, read_model
from ..reading.storage import Storage, map_file
from .errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    NoSuchFile,
    NotImplemented,
    StatusError,
    unsupported,
)
from .lookups import Lookup, lookups_by_input
from .memory import memory_returner
from .model import LoadedModel
from .options import SessionOptions

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def load(source: str | bytes, options: SessionOptions, device: torch.device) -> LoadedModel:
    _check_options(options, device)
    header = _read_header(source)
    _keep_forks_from_hanging()
    if options._entries.get("session.set_denormal_as_zero") == "1":
        torch.set_flush_denormal(True)
    try:
        model = LoadedModel(partial(_build, source, options, device), header, device)
    except (InvalidModelError, UnsupportedError) as error:
        raise _error_type(error, header).saying(error) from error
    if options.optimized_model_filepath:
        _save(source, options)
    return model


def _build(
    source: str | bytes, options: SessionOptions, device: torch.device, fed: frozenset[str]
) -> tuple[OptimizedModule, dict[str, list[Lookup]]]:
    # Graphs hold their weights in reference cycles. With the collector off they stay among its
    # young objects, and can be freed without a scan of everything that torch has made.
    with converting():
        folder = options._entries.get(_DATA_FOLDER)
        module = convert(_edited(source, options, fed), device=device, base_dir=folder, mmap=True)
        lookups = {} if device.type == "cpu" else lookups_by_input(module)
        gc.collect(0)
        with sparing_memory(memory_returner(module)):
            optimized = optimize(module)
        del module
        gc.collect(1)
    return optimized, lookups


def _check_options(options: SessionOptions, device: torch.device) -> None:
    if options._is_canceled:
        raise ModelLoadCanceled.saying("The options' load cancellation flag is set.")
    if options._entries.get("ep.context_enable") == "1":
        raise unsupported("writing a provider's compiled context")
    saved = os.fspath(options.optimized_model_filepath)
    default_format = "ORT" if saved.endswith(".ort") else "ONNX"
    if saved and options._entries.get("session.save_model_format", default_format) == "ORT":
        raise unsupported("writing the .ort format")
    is_deterministic = device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
    if options.use_deterministic_compute and not is_deterministic:
        raise unsupported(
            f"use_deterministic_compute on {device.type}",
            "Call torch.use_deterministic_algorithms(True) first.",
        )


def _read_header(source: str | bytes) -> onnx.ModelProto:
    """The model without its weights, for the facts that a signature does not keep."""
    try:
        if isinstance(source, bytes):
            return parse(memoryview(source), "The data", Storage(None))
        path = local_path(source)
        if not path.exists():
            raise NoSuchFile.saying(f"The file {source!r} doesn't exist.")
        return parse(map_file(path).data, repr(source), Storage(None))
    except InvalidModelError as error:
        raise (InvalidProtobuf if source else InvalidArgument).saying(error) from error


def _error_type(error: Exception, header: onnx.ModelProto) -> type[StatusError]:
    functions = {(function.domain, function.name) for function in header.functions}
    for node in header.graph.node:
        is_defined = onnx.defs.has(node.op_type, node.domain)
        is_culprit = node.op_type in str(error) and (node.domain, node.op_type) not in functions
        if is_culprit and not is_defined:
            return Fail if node.domain else InvalidGraph
    return InvalidGraph if isinstance(error, InvalidModelError) else NotImplemented


def _edited(source: str | bytes, options: SessionOptions, fed: frozenset[str]) -> Source:
    if not (fed or options._initializers or options._sizes_by_name or options._sizes_by_denotation):
        return source
    model = _read_with_overrides(source, options)
    for name in fed:
        model.graph.initializers.pop(name).const_value = None
    return model


def _read_with_overrides(source: str | bytes, options: SessionOptions) -> ir.Model:
    model = read_model(source, base_dir=options._entries.get(_DATA_FOLDER))
    for value in model.graph.inputs:
        if value.shape is not None:
            axes = range(len(value.shape))
            value.shape = ir.Shape([_size(value.shape, axis, options) for axis in axes])
    for graph in model.graphs():
        for name in graph.initializers.keys() & options._initializers.keys():
            value, given = graph.initializers[name], options._initializers[name]
            old, new = value.const_value, ir.Tensor(given.numpy(), name=name)
            if old is not None and (old.dtype, old.shape) != (new.dtype, new.shape):
                raise Fail.saying(
                    f"The initializer {name!r} is {old.dtype}{old.shape} in the model, "
                    f"but {new.dtype}{new.shape} in the options."
                )
            value.const_value = new
    return model


def _size(shape: ir.Shape, axis: int, options: SessionOptions) -> int | ir.SymbolicDim:
    size = shape[axis]
    by_denotation = options._sizes_by_denotation.get((shape.get_denotation(axis) or "").lower())
    if isinstance(size, ir.SymbolicDim):
        chosen = options._sizes_by_name.get(size.value or "", by_denotation)
        return size if chosen is None else chosen
    if by_denotation is not None and size >= 0 and by_denotation != size:
        raise InvalidArgument.saying(f"A size fixed at {size} cannot be set to {by_denotation}.")
    return size if by_denotation is None else by_denotation


def _save(source: str | bytes, options: SessionOptions) -> None:
    """Programs load this file the next time. torch's rewrites have no ONNX form, so it has none."""
    target = Path(options.optimized_model_filepath)
    if isinstance(source, str) and target.exists() and target.samefile(local_path(source)):
        return
    edited = _read_with_overrides(source, options)
    weights = (value.const_value for value in edited.graph.initializers.values())
    if (
        sum(weight.nbytes for weight in weights if weight is not None)
        > onnx.checker.MAXIMUM_PROTOBUF
    ):
        raise unsupported("optimized_model_filepath for a model over 2 GB", "Leave it empty.")
    model = ir.to_proto(edited)
    restore_maps((*model.graph.input, *model.graph.output, *model.graph.value_info))
    with drafting(target) as draft:
        onnx.save_model(model, draft, format="protobuf")


@cache
def _keep_forks_from_hanging() -> None:
    """OpenMP's threads do not survive a fork, and a child that asks for them waits for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
