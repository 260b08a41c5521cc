"""Opens a command's model and inputs, and keeps its output off them."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..conversion import convert
from ..errors import InputError
from ..module.converted import ConvertedModule
from ..passes.samples import Feeds, candidates, described, first_accepted
from ..reading.arrays import run_on_arrays
from ..reading.data_files import data_files
from ..reading.signature import Signature
from ..reading.sources import local_path, read_model
from ..validation.data_sets import read_inputs
from ..validation.verification import usable_device
from .options import parse_dims


@dataclass(frozen=True)
class Run:
    feeds: Feeds
    results: list[Any]
    made_up: list[str]
    """The inputs that the user did not give."""
    seed: int

    def inputs_text(self) -> str:
        text = described(self.feeds)
        if len(self.made_up) == len(self.feeds):
            return f"{text}, made up with seed {self.seed}" if self.feeds else text
        if self.made_up:
            return f"{text}. Not given, so made up with seed {self.seed}: {', '.join(self.made_up)}"
        return text


@dataclass(frozen=True)
class Loaded:
    module: ConvertedModule
    device: torch.device
    graph: ir.Graph | None = None

    def optimized(self) -> Callable[..., Any]:
        from ..optimizing.optimization import optimize

        return optimize(self.module)

    def run(
        self,
        inputs: Sequence[str] | None,
        dims: list[str] | None,
        seed: int,
        function: Callable[..., Any] | None = None,
    ) -> Run:
        """Inputs that the module accepts, and its results. `function` stands in for the module."""
        signature = self.module.signature
        given = given_inputs(inputs, signature)

        def attempt(feeds: Feeds) -> list[Any]:
            torch.manual_seed(seed)
            return run_on_arrays(function or self.module, signature, feeds, self.device)

        choices = candidates(signature, self.graph, given, parse_dims(dims), seed)
        feeds, results = first_accepted(choices, attempt)
        return Run(feeds, results, [name for name in feeds if name not in given], seed)


def load(model: str, device: str = "cpu", output: Path | None = None, **options: Any) -> Loaded:
    """`output` is where the command will write."""
    target, read = usable_device(device), read_model(model)
    if output is not None:
        keep_off(output, files_of(model))
    return Loaded(convert(read, device=target, **options), target, read.graph)


def files_of(model: str) -> list[Path]:
    """The model's own file, and those of its external data."""
    file = local_path(model)
    return [file, *(data_files(file) or ())]


def keep_off(output: Path, inputs: Iterable[str | Path]) -> None:
    for each in inputs:
        # An input may be given as NAME=FILE.
        for path in {str(each), str(each).partition("=")[2]}:
            if output.exists() and os.path.exists(path):
                is_data_set = os.path.isdir(path) and output.resolve().parent.samefile(path)
                if output.samefile(path) or (is_data_set and output.name.startswith("input_")):
                    raise InputError(f"{str(output)!r} is an input, and is not written over.")


def given_inputs(texts: Sequence[str] | None, signature: Signature) -> Feeds:
    """Files that name no input take, in order, those that nothing else gives."""
    given: Feeds = {}
    named = {text: _name_in(text, signature) for text in texts or ()}
    for text in sorted(texts or (), key=lambda text: named[text] is None):
        if (name := named[text]) is not None:
            found = {name: _value(name, text[len(name) + 1 :], signature)}
        else:
            unbound = next((each for each in signature.inputs if each not in given), None)
            found = read_inputs(Path(text), signature, unbound)
        if twice := found.keys() & given.keys():
            raise InputError(f"Input {min(twice)!r} was given twice.")
        given |= found
    return given


def _name_in(text: str, signature: Signature) -> str | None:
    if os.path.exists(text) or "=" not in text:
        return None
    names = [name for name in signature.inputs if text.startswith(f"{name}=")]
    if not names:
        name = text.partition("=")[0]
        raise InputError(f"There is no input {name!r}; the inputs are {list(signature.inputs)}.")
    return max(names, key=len)


def _value(name: str, text: str, signature: Signature) -> Any:
    try:
        return np.array(json.loads(text))
    except ValueError as error:
        if text.startswith("["):
            raise InputError(f"The value of {name!r} is not an array in JSON: {error}") from error
    found = read_inputs(Path(text), signature, name)
    if len(found) > 1 and name not in found:
        raise InputError(f"{text!r} holds {list(found)}, and no {name!r}.")
    return found.get(name, next(iter(found.values()), None))
