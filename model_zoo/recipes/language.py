"""Decoders with a KV cache."""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnx2torch_bridge.validation.sessions import open_session

from ..oracle import Feeds, answers
from .hub import hub_checkpoint, hub_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The three largest planets in the solar system are"


def smollm2(model: Path, precision: str = "fp32") -> list[Feeds]:
    if find_spec("onnxruntime_genai") is None:
        raise ModuleNotFoundError(name="onnxruntime_genai")
    weights = hub_checkpoint(SMOLLM2)
    with tempfile.TemporaryDirectory() as scratch:
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        result = subprocess.run(
            [*builder, "-p", precision, "-i", weights, "-o", model.parent, "-c", scratch],
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(f"the builder failed: ...{result.stderr[-250:]}")
    return first_two_steps(model, SMOLLM2, heads=3, head_size=64)


def smollm2_int4(model: Path) -> list[Feeds]:
    return smollm2(model, "int4")


def first_two_steps(model: Path, repository: str, *, heads: int, head_size: int) -> list[Feeds]:
    """The prompt with an empty cache, then the next token with the prompt's cache."""
    session = open_session(model)
    tokens = prompt_tokens(repository)
    empty = np.zeros((1, heads, 0, head_size), np.float32)
    known = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(tokens.size)[None],
        "use_cache_branch": np.array([False]),
    }
    first = {each.name: known.get(each.name, empty) for each in session.get_inputs()}
    return [first, next_step(first, answers(session, first))]


def prompt_tokens(repository: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub_file(repository, "tokenizer.json")))
    return np.array([tokenizer.encode(PROMPT).ids], np.int64)


def next_step(feeds: Feeds, outputs: dict[str, Any]) -> Feeds:
    """The inputs that continue a greedy decode."""
    length = feeds["attention_mask"].shape[1]
    known = {
        "input_ids": outputs["logits"][:, -1:].argmax(-1),
        "attention_mask": np.ones((1, length + 1), np.int64),
        "position_ids": np.array([[length]]),
        "use_cache_branch": np.array([True]),
        **{name.replace("present", "past_key_values"): value for name, value in outputs.items()},
    }
    return {name: known[name] for name in feeds}
