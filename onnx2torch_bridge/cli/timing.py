"""Times a converted module, node by node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import fx

from ..module.inlining import flat_graph
from ..module.origin import ORIGIN
from ..validation.nodes import Progress

_SECONDS = 1.0
_FEWEST_RUNS, _MOST_RUNS = 3, 50
_SIZES = "(sizes)"


@dataclass(frozen=True)
class NodeTime:
    name: str
    op_type: str
    """What runs: the operator, or the layer or fused operator that stands for it."""
    shape: str
    """Of its first output."""
    seconds: float


@dataclass(frozen=True)
class OperatorTime:
    op_type: str
    nodes: int
    seconds: float


@dataclass(frozen=True)
class Timings:
    nodes: list[NodeTime]
    """Slowest first. Nodes that were fused are one, and an If or a Loop includes its subgraphs."""
    call_seconds: float
    """Like each node's time, the least of all runs: other work on the machine only adds to it."""
    runs: int

    @property
    def node_seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    def operators(self) -> list[OperatorTime]:
        counts = Counter(node.op_type for node in self.nodes)
        seconds = dict.fromkeys(counts, 0.0)
        for node in self.nodes:
            seconds[node.op_type] += node.seconds
        found = (OperatorTime(name, counts[name], seconds[name]) for name in counts)
        return sorted(found, key=lambda operator: -operator.seconds)

    def to_dict(self) -> dict[str, Any]:
        tables: dict[str, Sequence[Any]] = {"nodes": self.nodes, "operators": self.operators()}
        return vars(self) | {name: list(map(vars, rows)) for name, rows in tables.items()}


@torch.no_grad()
def time_nodes(
    module: fx.GraphModule,
    arguments: Sequence[Any],
    device: torch.device,
    runs: int | None,
    progress: Progress,
) -> Timings:
    timer = _Timer(module, device)
    calls, start = [], perf_counter()
    for done in range(runs or _MOST_RUNS):
        if runs is None and done >= _FEWEST_RUNS and perf_counter() - start > _SECONDS:
            break
        progress("Timing", done, runs or 0)
        calls.append(timer.timed(lambda: module(*arguments))[1])
        timer.run(*arguments)
    # One ONNX node can be several steps, such as a pad and a convolution.
    steps: dict[str, dict[fx.Node, float]] = defaultdict(dict)
    for node, times in timer.times.items():
        origin = node.meta.get(ORIGIN)
        name = origin.name or next(filter(None, origin.outputs), "") if origin else _SIZES
        steps[name][node] = min(times)
    nodes = [timer.sum_up(name, seconds) for name, seconds in steps.items()]
    return Timings(sorted(nodes, key=lambda node: -node.seconds), min(calls), len(calls))


class _Timer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        super().__init__(module, graph=flat_graph(module))
        self.extra_traceback = False
        self.device = device
        self.times: dict[fx.Node, list[float]] = defaultdict(list)
        self.shapes: dict[fx.Node, torch.Size] = {}

    def timed(self, call: Callable[[], Any]) -> tuple[Any, float]:
        start = perf_counter()
        result = call()
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return result, perf_counter() - start

    def sum_up(self, name: str, seconds: dict[fx.Node, float]) -> NodeTime:
        total = sum(seconds.values())
        calls = [node for node in seconds if node.op == "call_module"]
        if not calls:
            return NodeTime(name, _SIZES, "-", total)
        main = max(calls, key=seconds.__getitem__)
        shape = str(list(self.shapes[main])) if main in self.shapes else "-"
        return NodeTime(name, type(self.fetch_attr(str(main.target))).__name__, shape, total)

    def run_node(self, n: fx.Node) -> Any:
        if n.op not in ("call_module", "call_function"):
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        function = self.fetch_attr(n.target) if isinstance(n.target, str) else n.target
        result, seconds = self.timed(lambda: function(*args, **kwargs))
        self.times[n].append(seconds)
        first = result[0] if isinstance(result, tuple) and result else result
        if n.op == "call_module" and isinstance(first, torch.Tensor):
            self.shapes[n] = first.shape
        return result
