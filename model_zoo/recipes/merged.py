"""A decoder as transformers.js loads it: with and without a cache, under one If."""

import tempfile
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper

from ..oracle import Feeds
from .hub import hub_checkpoint
from .language import first_two_steps

REPOSITORY = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64
CACHE = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class Decoder(torch.nn.Module):
    """Takes and gives the cache as plain tensors."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(
            hub_checkpoint(REPOSITORY), attn_implementation="eager"
        )

    def forward(self, tokens: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        from transformers import DynamicCache

        cache: Any = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        is_earlier = torch.arange(mask.shape[1]) <= positions[:, None, :, None]
        bias = torch.where(is_earlier & mask[:, None, None].bool(), 0, torch.finfo().min)
        result = self.model(
            tokens, attention_mask=bias, position_ids=positions, past_key_values=cache
        )
        return result.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def merged_decoder(model: Path) -> list[Feeds]:
    decoder = Decoder().eval()
    without_cache, with_cache = _export(decoder, []), _export(decoder, CACHE)
    graph = with_cache.graph
    shared: dict[tuple[Any, ...], onnx.TensorProto] = {}
    choice = helper.make_node(
        "If",
        ["use_cache_branch"],
        [output.name for output in graph.output],
        then_branch=_as_branch(graph, "then", shared),
        else_branch=_as_branch(without_cache.graph, "else", shared),
    )
    switch = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    inputs, weights = [*graph.input, switch], list(shared.values())
    graph.CopyFrom(helper.make_graph([choice], "merged", inputs, graph.output, weights))
    onnx.save(with_cache, model)
    return first_two_steps(model, REPOSITORY, heads=HEADS, head_size=HEAD_SIZE)


def _export(decoder: Decoder, cached: list[str]) -> onnx.ModelProto:
    before = 2 if cached else 0
    inputs = {
        "input_ids": torch.tensor([[1, 2, 3]]),
        "attention_mask": torch.ones(1, before + 3, dtype=torch.int64),
        "position_ids": torch.arange(before, before + 3)[None],
        **{f"past_key_values.{name}": torch.zeros(1, HEADS, before, HEAD_SIZE) for name in cached},
    }
    axes = {
        "input_ids": {1: "new"},
        "attention_mask": {1: "total"},
        "position_ids": {1: "new"},
        "logits": {1: "new"},
        **{f"past_key_values.{name}": {2: "past"} for name in cached},
        **{f"present.{name}": {2: "total"} for name in CACHE},
    }
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "decoder.onnx")
        torch.onnx.export(
            decoder,
            tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=["logits", *(f"present.{name}" for name in CACHE)],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
        return onnx.load(file)


def _as_branch(
    graph: onnx.GraphProto, prefix: str, shared: dict[tuple[Any, ...], onnx.TensorProto]
) -> onnx.GraphProto:
    """The graph with its weights moved out into `shared`, where equal ones are kept once."""
    graph = onnx.compose.add_prefix_graph(graph, f"{prefix}/", rename_inputs=False)
    kept = {w.name: shared.setdefault((*w.dims, w.raw_data), w).name for w in graph.initializer}
    for node in graph.node:
        node.input[:] = [kept.get(name, name) for name in node.input]
    return helper.make_graph(graph.node, prefix, [], graph.output)
