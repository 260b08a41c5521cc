"""What torch can do with a converted model. Each check returns a few words, or raises."""

import copy
import importlib
import io
import sys
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves, tree_map_only

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance
from onnx2torch_bridge.module.device_syncs import waiting_modules

from .gpu import FAKE, FAKE_WITHOUT_FLOAT64, run_on_gpu
from .subjects import Subject

YES = "yes"
NO_FLOATS = "no floats"


def on_gpu(subject: Subject, device: str = FAKE) -> str:
    """Gives the CPU's answers, and waits at just those nodes that `inspect` lists."""
    run = run_on_gpu(subject.module, subject.given, device)
    subject.check(lambda *_: run.outputs, subject.given)
    if run.used_float64:
        on_gpu(subject, FAKE_WITHOUT_FLOAT64)
    if run.waited is None:
        return YES
    listed = waiting_modules(subject.module)
    _require(run.waited == run.ran & listed.keys(), f"it waits at {sorted(run.waited)}")
    syncs = bridge.inspect(subject.source).syncs
    _require(syncs == [*dict.fromkeys(map(str, listed.values()))], f"inspect lists {syncs}")
    return f"{len(syncs)} may wait" if syncs else YES


def compiles(subject: Subject, *, backend: str = "eager", fullgraph: bool = True) -> str:
    graphs: list[fx.GraphModule] = []

    def counting(graph: fx.GraphModule, inputs: list[Tensor]) -> Any:
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(subject.module, backend=counting, fullgraph=fullgraph, dynamic=True)
    subject.check(compiled, subject.samples[0])
    graphs.clear()
    subject.check(compiled, subject.samples[1])
    if not fullgraph:
        return "graph breaks"
    _require(not graphs, "it compiled again for other sizes")
    return "once"


def exports(subject: Subject) -> str:
    module = subject.module
    program = torch.export.export(module, subject.samples[0], dynamic_shapes=module.dynamic_shapes)
    subject.check(program.module(), *subject.samples)
    return YES


def exports_to_onnx(subject: Subject) -> str:
    """The result runs in onnxruntime."""
    module = subject.module
    with torch.no_grad():  # Or it fails on the gradients of torch.cond.
        program: Any = torch.onnx.export(
            module, subject.samples[0], dynamic_shapes=module.dynamic_shapes, verbose=False
        )
    is_single = len(module.signature.output_names) == 1
    subject.check(lambda *x: program(*x)[0] if is_single else program(*x), *subject.samples)
    return YES


def vmaps(subject: Subject) -> str:
    """Inputs of rank 0, such as a sample rate, are shared."""
    other = tuple(x.flip(-1) if x.ndim else x for x in subject.given)
    pairs = [
        torch.stack(pair) if pair[0].ndim else pair[0]
        for pair in zip(subject.given, other, strict=True)
    ]
    axes = tuple(0 if x.ndim else None for x in subject.given)
    with torch.no_grad():
        results = torch.func.vmap(subject.module, axes)(*pairs)
    for row, inputs in enumerate((subject.given, other)):
        picked = tree_map_only(Tensor, partial(torch.select, dim=0, index=row), results)
        subject.check(lambda *_, picked=picked: picked, inputs)
    return YES


def differentiates(subject: Subject) -> str:
    """grad and jacrev give autograd's gradients, for the weights and the float inputs."""
    module = subject.module
    floats = {str(i): x for i, x in enumerate(subject.given) if x.is_floating_point()}

    def loss(weights: dict[str, Tensor], floats: dict[str, Tensor]) -> Tensor:
        inputs = tuple(floats.get(str(i), x) for i, x in enumerate(subject.given))
        outputs = tree_leaves(torch.func.functional_call(module, weights, inputs))
        parts = [y.square().mean() for y in outputs if y.is_floating_point()]
        return torch.stack(parts).sum() if parts else torch.zeros(())

    free = tree_map_only(
        Tensor, lambda x: x.detach().requires_grad_(), (dict(module.named_parameters()), floats)
    )
    if not (total := loss(*free)).requires_grad:
        return NO_FLOATS
    expected = torch.autograd.grad(total, tree_leaves(free), materialize_grads=True)
    for transform in (torch.func.grad, torch.func.jacrev):
        with torch.no_grad():
            actual = tree_leaves(transform(loss, (0, 1))(*free))
        distance = torch.nn.utils.get_total_norm(
            a - b for a, b in zip(actual, expected, strict=True)
        )
        size = torch.nn.utils.get_total_norm(expected)
        _require(bool(distance <= Tolerance.rtol * size), f"it is off by {distance / size:.0e}")
    return YES


def casts(dtype: torch.dtype, subject: Subject) -> str:
    """Gives the distance from float32's answers, as a share of their norm."""
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in subject.given]
    with torch.no_grad():
        actual = tree_leaves(copy.deepcopy(subject.module).to(dtype)(*inputs))
        expected = tree_leaves(subject.module(*subject.given))
    errors = []
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.is_floating_point():
            _require(got.dtype == dtype, f"an output is {got.dtype}")
            _require(bool(got.isfinite().all()), "an output is not finite")
            errors.append(float((got.double() - wanted).norm() / wanted.norm().clamp(min=1e-30)))
    return f"{max(errors):.0e}" if errors else NO_FLOATS


def threads(subject: Subject) -> str:
    calls = [subject.given, tuple(x.flip(-1) if x.ndim else x for x in subject.given)]
    call = torch.no_grad()(subject.module.__call__)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: call(*inputs), calls * 2))
    for index, inputs in enumerate(calls):
        expected = call(*inputs)
        for actual in results[index::2]:
            subject.check_results(actual, expected)
    return YES


def saves(subject: Subject) -> str:
    """deepcopy, torch.save and a state_dict keep the class, the signature and the way back."""
    module, file = subject.module, io.BytesIO()
    torch.save(module, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    refilled = bridge.convert(subject.source)
    for tensor in refilled.state_dict().values():
        tensor.zero_()
    refilled.load_state_dict(module.state_dict(), strict=True)
    written = bridge.export(module)
    for other in (copy.deepcopy(module), loaded, refilled):
        _require(isinstance(other, bridge.ConvertedModule), f"it became a {type(other)}")
        _require(other.signature == module.signature, "the signature changed")
        _require(bridge.export(other) == written, "it exports to another model")
        subject.check(other, subject.given, tolerance=Tolerance(0, 0))
    return YES


def becomes_source(subject: Subject) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        name = f"generated_{uuid.uuid4().hex}"
        bridge.to_source(subject.module, Path(scratch, name))
        with patch.object(sys, "path", [scratch, *sys.path]):
            subject.check(importlib.import_module(name).load(), subject.given)
    return YES


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


CHECKS: dict[str, Callable[[Subject], str]] = {
    "fake CUDA": on_gpu,
    "compile": compiles,
    "export": exports,
    "onnx.export": exports_to_onnx,
    "vmap": vmaps,
    "grad": differentiates,
    "half": partial(casts, torch.float16),
    "bfloat16": partial(casts, torch.bfloat16),
    "double": partial(casts, torch.float64),
    "threads": threads,
    "save": saves,
    "source": becomes_source,
}
