"""A converted model with inputs of two sizes, for the checks of what torch can do with it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import onnx2torch_bridge as bridge
from onnx2torch_bridge.compare import Tolerance, compare
from onnx2torch_bridge.reading.arrays import numpy_outputs, torch_inputs
from onnx2torch_bridge.validation.data_sets import read_data_set
from onnx2torch_bridge.validation.model_folders import open_layout

from . import light

Inputs = tuple[Any, ...]


def real_models(shared: Path) -> list[Path]:
    """The folders in ../shared that hold more than a test graph of a few nodes."""
    models = (each for group in ("zoo", "models") for each in shared.glob(f"{group}/*/model.onnx"))
    return sorted(each.parent for each in models if not each.parent.name.startswith("vespa-"))


@dataclass(frozen=True)
class Subject:
    source: Path
    module: bridge.ConvertedModule
    given: Inputs
    """From the model's first data set."""
    samples: tuple[Inputs, Inputs]
    """Every free size is above 1, and differs between the two, as far as the model lets it."""

    @classmethod
    def of(cls, folder: Path) -> "Subject":
        with open_layout(folder) as layout:
            module = bridge.convert(layout.model)
            signature = module.signature
            feeds = read_data_set(layout.data_sets[0], signature).inputs
        named = torch_inputs(signature, feeds, torch.device("cpu"))
        given = tuple(named[name] for name in signature.inputs)
        # torch.compile takes equal sizes for one, so these avoid the usual fixed ones.
        first = _varied(module, given, lambda size: [5] if size == 1 else [size + 8] * (size < 5))
        second = _varied(module, given, lambda size: [7] if size == 1 else [size + 3, size + 32])
        return cls(layout.model, module, given, (first, second))

    @classmethod
    def of_light(cls, name: str, folder: Path) -> "Subject":
        """One of the onnx package's architectures, which is written into the folder."""
        source = folder / f"{name}.onnx"
        (feeds,) = light.build(name, source)
        inputs = tuple(map(torch.from_numpy, feeds.values()))
        return cls(source, bridge.convert(source), inputs, (inputs, inputs))

    def check(
        self, run: Callable[..., Any], *samples: Inputs, tolerance: Tolerance | None = None
    ) -> None:
        """Raises unless `run` gives the module's own answers."""
        for inputs in samples:
            with torch.no_grad():
                self.check_results(run(*inputs), self.module(*inputs), tolerance)

    def check_results(self, actual: Any, expected: Any, tolerance: Tolerance | None = None) -> None:
        got, wanted = (numpy_outputs(self.module.signature, each) for each in (actual, expected))
        if not (difference := compare(got, wanted, tolerance)).matches:
            raise AssertionError(difference.problem)


def _varied(
    module: bridge.ConvertedModule, given: Inputs, choices: Callable[[int], list[int]]
) -> Inputs:
    """Changes the free axes that have one size together, to the first choice that runs."""
    groups: dict[int, list[tuple[int, int]]] = {}
    for index, free in enumerate(module.dynamic_shapes.values()):
        for axis in free or ():
            groups.setdefault(given[index].shape[axis], []).append((index, axis))
    for size, places in sorted(groups.items(), reverse=True):
        for choice in filter(lambda choice: choice > 1, choices(size)):
            changed = list(given)
            for index, axis in places:
                changed[index] = _resized(changed[index], axis, choice)
            with suppress(bridge.BridgeError), torch.no_grad():
                module(*changed)
                given = tuple(changed)
                break
    return given


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
