"""Compiles recordings with Inductor, torch's compiler."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError, brief
from ..replay.listing import Instruction, Listing, leaves, refs
from . import private

_SETTINGS = {
    "fx_graph_cache": False,  # Its key would hash every weight. Built C++ is cached anyway.
    "assert_indirect_indexing": False,  # Only constant indices are compiled.
    "size_asserts": False,  # Callers have compared the sizes.
    "pattern_matcher": False,  # It would put ReLU back inside oneDNN's layers, which lose NaN.
    # By default, a sum of six terms is already split over several passes through memory.
    "realize_reads_threshold": 32,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 200,
}
_FEWEST_STEPS = 12
_one_at_a_time = threading.Lock()


def compile_steps(listing: Listing) -> None:
    """Joins each long run of compilable steps into one step, which compiles when first called."""
    steps: list[Instruction] = []
    remaining = Counter(refs(listing.output))
    remaining.update(ref for step in listing.steps for ref in step.reads)
    for compilable, group in groupby(listing.steps, lambda step: step.compilable):
        run = list(group)
        remaining.subtract(ref for step in run for ref in step.reads)
        if not compilable or len(run) < _FEWEST_STEPS:
            steps += run
            continue
        made = dict.fromkeys(ref for step in run for ref in refs(step.result))
        inputs = tuple(dict.fromkeys(ref for step in run for ref in step.reads if ref not in made))
        outputs = tuple(ref for ref in made if remaining[ref])
        steps.append(
            Instruction(outputs, Compiled(Listing(inputs, run, outputs).function()), inputs)
        )
    listing.steps = steps


class Compiled:
    """A function of tensors that returns a tuple, for the shapes and strides of its first call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function  # It also keeps its constants alive.
        self._kernel: Any = None

    def __call__(self, *args: Tensor) -> Any:
        if self._kernel is None:
            self._compile(args)
        return self._kernel(list(args))

    def _compile(self, args: Sequence[Tensor]) -> None:
        with _one_at_a_time, torch.inference_mode(False), torch.no_grad():
            try:
                self._kernel = self._kernel or _by_inductor(self._function, args)
            except Exception as error:
                raise UnsupportedError(
                    f"torch could not compile this model ({brief(error)}). "
                    "Without compile=True, optimize needs no compiler."
                ) from error


def _by_inductor(function: Callable[..., Any], args: Sequence[Tensor]) -> Any:
    """Enters below autograd and freezing, whose passes would pack the weights a second time."""
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    inductor = private.compiler()
    mode = inductor.FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
    )
    with mode:
        fakes = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in args
        ]
    on_cpu = all(x.is_cpu for x in args)
    wanted = {**_SETTINGS, "cpp_wrapper": on_cpu}
    known = {name: value for name, value in wanted.items() if hasattr(inductor.config, name)}
    settings = inductor.config.patch(known)
    with settings, inductor.set_fake_mode(mode), inductor.tracing(inductor.TracingContext(mode)):
        with mode, inductor.python_dispatcher():
            graph = make_fx(torch.func.functionalize(function), inductor.decompositions())(*fakes)
        graph.graph.eliminate_dead_code()
        # Results keep the strides that they were recorded with, which later steps rely on.
        output = graph.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(leaves(output.args))))
        return inductor.compile_graph(graph, fakes, cpp_wrapper=on_cpu, is_inference=True)
