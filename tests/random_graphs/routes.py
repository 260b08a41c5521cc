"""Takes one case down each route through the package, and yields what is wrong."""

from functools import cached_property, partial

import numpy as np
import onnxruntime
import torch

import onnx2torch_bridge as bridge
from tests.codegen.support import written
from tests.random_graphs.cases import unfused
from tests.random_graphs.judging import OPTIMIZED, STRICT, disagreement, shaken

_LEVELS = onnxruntime.GraphOptimizationLevel
_DIFFER_WHERE_NOT_FINITE = {
    *("MaxPool", "GlobalMaxPool", "ReduceMax", "LSTM", "GRU", "RNN"),
    *("QuantizeLinear", "DynamicQuantizeLinear", "Clip", "Resize", "LogSoftmax"),
}
"""With a NaN or an infinity, onnxruntime and onnx.reference differ on these, so the unfused graph
is the oracle. Its single operators have their own tests."""


def session(model, level=_LEVELS.ORT_DISABLE_ALL):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = level
    return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None)


def _as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


class Routes:
    def __init__(self, case, folder):
        self.model, self.calls, self.folder = case.model, case.calls, folder
        self.count = len(self.model.graph.output)
        self.expected = list(map(session(self.model), self.calls))
        self.module = bridge.convert(self.model)

    @cached_property
    def _shaken_session(self):
        return session(shaken(self.model))

    @cached_property
    def _unfused(self):
        return bridge.convert(unfused(self.model))

    @cached_property
    def _shaken_unfused(self):
        return bridge.convert(unfused(shaken(self.model)))

    def _run(self, module, feeds):
        """Writes over the results, as a caller may, and sees that the inputs are unchanged."""
        inputs = [torch.tensor(array) for array in feeds.values()]
        with torch.no_grad():
            results = _as_tuple(module(*inputs))[: self.count]
        for tensor, array in zip(inputs, feeds.values(), strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array)
        arrays = [each.numpy().copy() for each in results]
        for each in results:
            each.numpy().fill(7)
        return arrays

    def _judged(self, run, tolerance=STRICT, is_onnxruntime=False):
        has_quirks = any(node.op_type in _DIFFER_WHERE_NOT_FINITE for node in self.model.graph.node)
        for index, (feeds, expected) in enumerate(zip(self.calls, self.expected, strict=True)):
            actual, others = run(feeds), partial(self._run_shaken, feeds)
            fault = disagreement(actual, expected, others, tolerance)
            if fault and has_quirks and not is_onnxruntime and self._meets_nonfinite(feeds):
                others = partial(self._run, self._shaken_unfused, feeds)
                fault = disagreement(actual, self._run(self._unfused, feeds), others, tolerance)
            if fault:
                yield f"call {index}: {fault}"

    def _run_shaken(self, feeds):
        return self._shaken_session(feeds)

    def _meets_nonfinite(self, feeds):
        values = (*feeds.values(), *session(unfused(self.model))(feeds))
        return not all(np.isfinite(each).all() for each in values)

    def convert(self):
        return self._judged(partial(self._run, self.module))

    def optimize(self):
        return self._judged(partial(self._run, bridge.optimize(self.module)), OPTIMIZED)

    def export(self):
        exported = bridge.export(self.module)
        session(exported, _LEVELS.ORT_ENABLE_ALL)
        return self._judged(session(exported), is_onnxruntime=True)

    def source(self):
        return self._judged(partial(self._run, written(self.module, self.folder / "net")))

    def _gradients(self, module, feeds):
        inputs = [torch.tensor(x, requires_grad=x.dtype == np.float32) for x in feeds.values()]
        results = _as_tuple(module(*inputs))[: self.count]
        generator = torch.Generator().manual_seed(0)
        loss = sum((y * torch.randn(y.shape, generator=generator)).sum() for y in results)
        floats = [x for x in inputs if x.requires_grad]
        gradients = torch.autograd.grad(loss + floats[0].sum(), floats, materialize_grads=True)
        return [torch.cat([each.flatten() for each in gradients]).numpy()]

    def gradients(self):
        """The loss includes an input, which sets the scale for gradients that cancel to 0."""
        for index in (0, 4):
            feeds = self.calls[index]
            (actual,), (expected,) = (
                self._gradients(m, feeds) for m in (self.module, self._unfused)
            )
            # Behind a guard against NaN, the unfused Softmax still has NaN for its gradient.
            expected = np.where(np.isnan(expected), actual, expected)
            others = partial(self._gradients_when_shaken, feeds)
            if fault := disagreement([actual], [expected], others):
                yield f"call {index}: {fault}"

    def _gradients_when_shaken(self, feeds):
        return self._gradients(self._shaken_unfused, feeds)
