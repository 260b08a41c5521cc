"""A seed's graph, and the inputs to call it with."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from tests.random_graphs import idioms
from tests.random_graphs.builder import FREE_WIDTH, Builder
from tests.random_graphs.motifs import MOTIFS

_SIZES = {"batch": (1, 2, 3), "length": (1, 2, 5, 9), "width": (1, 3, 6)}


@dataclass
class Case:
    model: onnx.ModelProto
    calls: list[dict]
    """Four of one size, the last with NaN or infinities; another size; the first size again."""


def random_case(seed):
    g = Builder(seed)
    motifs = list(MOTIFS)
    first = motifs[seed % len(motifs)]
    x = g.input(_input_shape(g, g.pick(*MOTIFS[first])))
    has_scopes = g.chance(0.7)
    is_from_torch = g.chance(0.1 if first.__module__ == idioms.__name__ else 0.6)
    for index in range(g.pick(1, 2, 3, 4)):
        fitting = [each for each in motifs if x.rank in MOTIFS[each]]
        chosen = g.pick(*fitting) if index else first
        repeats, state = g.pick(1, 1, 1, 2), g.random.getstate()
        for repeat in range(repeats):
            if x.rank in MOTIFS[chosen]:
                g.random.setstate(state)  # Blocks that are alike but for their weights.
                scope = (f"stage{index // 2}", f"{chosen.__name__}.{index + repeat}")
                x = _in_scope(g, chosen, x, scope if has_scopes else ())
    g.outputs.append(x)
    for node in () if is_from_torch else g.nodes:
        node.name = node.name.removeprefix("/")
    sizes = [_sizes(g.random) for _ in range(2)]
    calls = [_feeds(g, sizes[index]) for index in (0, 0, 0, 0, 1, 0)]
    # Beside +inf, a log-softmax is NaN or -inf, by the order of its steps.
    is_infinity_clear = all(node.op_type != "ReduceMax" for node in g.nodes)
    poisons = (np.nan, np.inf, -np.inf) if is_infinity_clear else (np.nan,)
    data = calls[3]["input0"]
    for _ in range(g.pick(1, 2)):
        data.flat[g.random.randrange(data.size)] = g.pick(*poisons)
    return Case(g.model(), calls)


def _input_shape(g, rank):
    batch, length = g.pick(1, 2, "batch", "batch"), g.pick(1, 5, "length", "length")
    channels, width = g.pick(1, 2, 4, 4, 6, "channels"), g.pick(4, "width")
    if rank <= 3 and g.chance(0.7):
        return (batch, *(length,) * (rank - 2), channels)
    return (batch, channels, length, width, 2)[:rank]


def _in_scope(g, motif, x, scope):
    """Some nodes move to a scope of their own, or out, so that patterns straddle blocks."""
    g.scope, start = scope, len(g.nodes)
    y = motif(g, x)
    for node in g.nodes[start:] if scope else ():
        folder, _, label = node.name.rpartition("/")
        folder = g.pick(folder, folder, f"{folder}/part{node.op_type.lower()}")
        node.name = f"{g.near(folder, '', f'/{scope[0]}', '/stage0/shared')}/{label}"
    return y


def _sizes(chooser: random.Random):
    sizes = {symbol: chooser.choice(options) for symbol, options in _SIZES.items()}
    return sizes | {"channels": chooser.choice((1, FREE_WIDTH))}


def _feeds(g, sizes):
    feeds = {}
    for value, fill in g.inputs.items():
        shape = [sizes.get(size, size) for size in value.shape]
        data = fill(g.numbers, shape) if fill else g.numbers.standard_normal(shape)
        feeds[value.name] = np.asarray(data, helper.tensor_dtype_to_np_dtype(value.element_type))
    return feeds


def unfused(model):
    """With every value as an output too, no node can vanish into another."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    given = {each.name for each in model.graph.output}
    names = (name for node in model.graph.node for name in node.output if name not in given)
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return copy
