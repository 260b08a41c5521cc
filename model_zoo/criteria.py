"""What it takes for a file to match onnxruntime: `verify`, and for some files more."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx2torch_bridge import backend
from onnx2torch_bridge.validation.data_sets import read_data_set
from onnx2torch_bridge.validation.report import Check, Report
from onnx2torch_bridge.validation.sessions import open_session
from onnx2torch_bridge.validation.verification import verify

from .oracle import Feeds, answers
from .recipes import kokoro
from .recipes.language import next_step

Criterion = Callable[[Path, str], Report]
"""Takes a folder and a device."""

DECODED_TOKENS = 20


def same_outputs(folder: Path, device: str) -> Report:
    return verify(folder, device=device)


def same_tokens(folder: Path, device: str) -> Report:
    """The same outputs, and a greedy decode in which each side keeps its own KV cache."""
    report = verify(folder, device=device)
    model = folder / "model.onnx"
    ours, session = backend.prepare(model, device), open_session(model)
    signature = ours.module.signature
    prompt = read_data_set(folder / "test_data_set_0", signature).inputs
    actual = _decode(lambda f: dict(zip(signature.output_names, ours.run(f), strict=True)), prompt)
    expected = _decode(lambda feeds: answers(session, feeds), prompt)
    problem = None if actual == expected else f"tokens {actual}, expected {expected}"
    check = Check("greedy decode", "tokens", None, problem, f"{DECODED_TOKENS} tokens")
    return replace(report, checks=(*report.checks, check))


def _decode(run: Callable[[Feeds], dict[str, Any]], feeds: Feeds) -> list[int]:
    tokens = []
    for _ in range(DECODED_TOKENS):
        feeds = next_step(feeds, run(feeds))
        tokens.append(int(feeds["input_ids"].item()))
    return tokens


def kokoro_in_parts(name: str, folder: Path, device: str) -> Report:
    """The cut file by its outputs, and the published one node by node."""
    report = verify(folder, device=device)
    whole = verify(kokoro.published(name), inputs=kokoro.inputs(), nodes=True, device=device)
    assert whole.nodes is not None
    problem = None if whole.matches else " ".join(whole.lines())
    note = f"{len(whole.nodes.checks)} nodes, each within {whole.nodes.largest_isolated:.1e}"
    check = Check("published file", "nodes", None, problem, note)
    return replace(report, checks=(*report.checks, check))
