"""Capture and replay: against a mock with torch's rules, and with `--device` on a real GPU."""

import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

import onnx2torch_bridge as bridge
from onnx2torch_bridge.ops.tensor.index_checks import checking_indices
from onnx2torch_bridge.optimizing.backends import cuda_graphs
from onnx2torch_bridge.optimizing.backends.cuda_graphs import CudaGraph
from tests.ops.structure_cases import parsed

X = torch.arange(4.0)


class MockCuda(threading.local):
    """A graph here runs its function again, and spoils the results of the others in its pool."""

    current, capturing = "default", None

    def __init__(self, shared):
        self.shared = shared

    def Event(self):
        return SimpleNamespace(wait=lambda: None, record=lambda: None)

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda _: None)

    def CUDAGraph(self):
        return MockGraph(self.shared)

    def device(self, _):
        return nullcontext()

    def current_stream(self):
        return self.current

    def is_current_stream_capturing(self):
        return self.capturing is not None

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        shared = self.shared
        assert shared.one_capture.acquire(blocking=False), "two captures at once"
        assert pool is None or shared.users[pool], "the pool was freed"
        assert pool not in shared.broken_pools
        graph.handle = pool or object()
        shared.users[graph.handle] += 1
        before, self.current, self.capturing = self.current, stream, graph
        shared.is_generator_capturing = True
        threading.Event().wait(0.01)  # Gives other threads their turn.
        try:
            yield
        except RuntimeError:
            shared.broken_pools.add(graph.handle)
            raise
        finally:
            self.capturing = None
            shared.one_capture.release()
        self.current, shared.is_generator_capturing = before, False

    def capturable(self, function):
        def run(*args):
            results = function(*args)
            if self.capturing:
                self.capturing.work = function, args, results
                self.shared.results.setdefault(self.capturing.handle, []).extend(results)
            return results

        return run


class MockGraph:
    handle = None

    def __init__(self, shared):
        self.shared = shared

    def __del__(self):
        self.shared.users[self.handle] -= 1

    def pool(self):
        return self.handle

    def replay(self):
        function, args, results = self.work
        self.shared.replays += 1
        for each in self.shared.results[self.handle]:
            each.fill_(torch.nan)
        for fixed, result in zip(results, function(*args), strict=True):
            fixed.copy_(result)
        threading.Event().wait(0.001)


@pytest.fixture
def cuda(monkeypatch):
    shared = SimpleNamespace(one_capture=threading.Lock(), users=Counter(), broken_pools=set())
    vars(shared).update(results={}, replays=0, is_generator_capturing=False)
    mock = MockCuda(shared)
    for name in vars(MockCuda).keys() & vars(torch.cuda).keys():
        if not name.startswith("_"):
            monkeypatch.setattr(torch.cuda, name, getattr(mock, name))
    monkeypatch.setattr(cuda_graphs, "_pools", {})
    return mock


def scaling(cuda, factor):
    return CudaGraph(cuda.capturable(lambda x: (x * factor,)), [X])


def test_threads_take_turns_in_one_pool(cuda):
    graphs = [scaling(cuda, factor) for factor in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: graphs[n % 4](X + n)[0], range(24)))
    assert all(torch.equal(y, (X + n) * (n % 4)) for n, y in enumerate(results))
    assert [*(+cuda.shared.users).values()] == [4]
    assert cuda.shared.replays >= 4


def test_each_gpu_has_its_pool_and_all_share_the_lock(cuda):
    graphs = [scaling(cuda, 2) for _ in range(4)]
    for index, graph in enumerate(graphs):
        graph._device = torch.device("cuda", index)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, X * 2) for (y,) in pool.map(lambda graph: graph(X), graphs))
    assert [*(+cuda.shared.users).values()] == [1, 1, 1, 1]


def test_a_pool_is_not_used_after_its_last_graph(cuda):
    scaling(cuda, 2)(X)
    gc.collect(0)
    assert not +cuda.shared.users
    assert torch.equal(scaling(cuda, 3)(X)[0], X * 3)


def test_a_failed_capture_falls_back_and_harms_nothing(cuda):
    attempts = []

    def waiting(x):
        if cuda.capturing:
            attempts.append(x)
            raise RuntimeError("operation not permitted when stream is capturing")
        return (x + 1,)

    earlier, failing = scaling(cuda, 2), CudaGraph(waiting, [X])
    earlier(X)
    with pytest.warns(RuntimeWarning, match="without a CUDA graph: operation not permitted"):
        assert torch.equal(failing(X)[0], X + 1)
    assert cuda.current == "default"
    assert not cuda.shared.is_generator_capturing
    assert torch.equal(failing(X * 2)[0], X * 2 + 1)
    assert len(attempts) == 1
    assert torch.equal(scaling(cuda, 3)(X)[0], X * 3)
    assert torch.equal(earlier(X + 1)[0], X * 2 + 2)
    assert cuda.shared.replays == 3


def test_nothing_is_replayed_in_the_callers_capture_or_under_checks(cuda):
    graph = scaling(cuda, 2)
    with cuda.graph(cuda.CUDAGraph(), None, cuda.Stream(), "global"):
        assert torch.equal(graph(X)[0], X * 2)
    with checking_indices():
        assert torch.equal(graph(X)[0], X * 2)
    assert cuda.shared.replays == 0


MODEL = """g (float[n] x) => (float[n] y) {
    a = Sin(x) b = Mul(a, x) c = Cos(b) d = Add(c, a) y = Softmax(d)
}"""


def test_optimize_replays_a_shape_that_recurs(cuda, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "suits", lambda _: True)
    monkeypatch.setattr(cuda_graphs, "CudaGraph", lambda f, x: CudaGraph(cuda.capturable(f), x))
    module = bridge.convert(parsed(MODEL))
    fast = bridge.optimize(module)
    results = [fast(X + n) for n in range(5)]
    torch.testing.assert_close(results, [module(X + n) for n in range(5)])
    assert cuda.shared.replays == 3


@pytest.mark.filterwarnings("error:Part of a model runs without")
def test_threads_and_shapes_on_gpu(real_gpu):
    module = bridge.convert(parsed(MODEL))
    fast = bridge.optimize(bridge.convert(parsed(MODEL), device=real_gpu))
    inputs = [torch.rand(100 + n // 20) for n in range(160)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: fast(x.to(real_gpu)).cpu(), inputs))
    torch.testing.assert_close(results, list(map(module, inputs)))


def test_a_failed_capture_on_gpu(gpu):
    if gpu != "cuda":
        pytest.skip("needs --device cuda")
    x = X.cuda()
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        assert torch.equal(CudaGraph(lambda x: (x * x[2].item(),), [x])(x)[0], x * 2)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(2, device=gpu).max() < 1
    later = CudaGraph(lambda x: (x * 3,), [x])
    assert torch.equal(later(x)[0], x * 3)
    assert later._captured
