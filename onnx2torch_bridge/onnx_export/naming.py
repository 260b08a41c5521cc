"""The names that the user gives to a model's inputs, outputs and free sizes."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..errors import ExportError
from ..reading.signature import Signature
from ..reading.value_types import TensorType

DynamicAxes = Mapping[str, Mapping[int, str]]


@dataclass(frozen=True)
class Naming:
    input_names: Sequence[str]
    output_names: Sequence[str]
    dynamic_axes: DynamicAxes

    def __post_init__(self) -> None:
        _check_list("input_names", self.input_names)
        _check_list("output_names", self.output_names)

    def completed_by(self, signature: Signature) -> "Naming":
        """A converted model's own names and free sizes, wherever the user gave none."""
        inputs = _filled(self.input_names, list(signature.inputs))
        axes = {
            name: {
                axis: size or f"{name}_{axis}"
                for axis, size in enumerate(kind.shape or ())
                if not isinstance(size, int)
            }
            for name, kind in zip(inputs, signature.inputs.values(), strict=False)
            if isinstance(kind, TensorType)
        }
        outputs = _filled(self.output_names, signature.output_names)
        return Naming(inputs, outputs, axes | dict(self.dynamic_axes))

    def of_arguments(self, module: nn.Module, args: tuple[Any, ...]) -> dict[str, Tensor]:
        """The tensors in `args`. Those that are given no name take their parameter's."""
        tensors = [
            ("_".join(str(step).strip("[]'.") for step in path), leaf)
            for path, leaf in pytree.tree_flatten_with_path(bound_arguments(module, args))[0]
            if isinstance(leaf, Tensor)
        ]
        if (given := len(self.input_names)) > len(tensors):
            raise ExportError(f"Got {given} input_names, but args holds {len(tensors)} tensors.")
        names = _filled(self.input_names, [name for name, _ in tensors])
        _check_list("input_names", names)
        self._check_interface([*names, *self.output_names])
        return {name: tensor for name, (_, tensor) in zip(names, tensors, strict=True)}

    def free_axes(self, name: str, rank: int) -> dict[int, str]:
        free = self.dynamic_axes.get(name, {})
        if not isinstance(free, Mapping) or not all(
            isinstance(axis, int) and -rank <= axis < rank and isinstance(size, str)
            for axis, size in free.items()
        ):
            raise ExportError(
                f"dynamic_axes must map some of the {rank} axes of {name!r} to names, as in "
                f"{{0: 'batch'}}, but has {free!r}."
            )
        return {axis % rank: size for axis, size in free.items()}

    def apply(self, graph: ir.Graph) -> None:
        sides = {
            "input": (self.input_names, graph.inputs),
            "output": (self.output_names, graph.outputs),
        }
        renamed: list[ir.Value] = []
        for side, (names, values) in sides.items():
            if len(names) > len(values):
                raise ExportError(f"Got {len(names)} {side}_names for {len(values)} {side}s.")
            for name, value in zip(names, values, strict=False):
                value.name = name
                renamed.append(value)
        # A file may list an output twice, or an input among its outputs.
        kept = {each.name: None for each in (*graph.inputs, *graph.outputs) if each not in renamed}
        self._check_interface([str(name) for name in (*(each.name for each in renamed), *kept)])
        if self.dynamic_axes:
            self._name_axes(graph)

    def _check_interface(self, names: list[str]) -> None:
        if len(set(names)) != len(names):
            raise ExportError(f"The names of inputs and outputs must differ: {names}.")
        if unknown := [name for name in self.dynamic_axes if name not in names]:
            raise ExportError(f"dynamic_axes names {unknown[0]!r}, which is none of {names}.")

    def _name_axes(self, graph: ir.Graph) -> None:
        """Puts the given names in place of the symbols, also inside sizes such as 2*s0."""
        names: dict[str, str] = {}
        for value in (*graph.inputs, *graph.outputs):
            if value.shape is not None and value.name in self.dynamic_axes:
                value.shape = shape = value.shape.copy()
                for axis, name in self.free_axes(str(value.name), len(shape)).items():
                    if isinstance(shape[axis], int):
                        raise ExportError(
                            f"Axis {axis} of {value.name!r} cannot vary: the module fixes it at "
                            f"{shape[axis]}."
                        )
                    names.setdefault(str(shape[axis]), name)
                    shape[axis] = name
        given = {name for free in self.dynamic_axes.values() for name in free.values()}

        def renamed(size: int | ir.SymbolicDim) -> int | str | None:
            text = size if isinstance(size, int) else size.value
            if not isinstance(text, str) or text in given:
                return text
            return names.get(text) or re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)

        results = (value for node in graph.all_nodes() for value in node.outputs)
        for value in (*graph.inputs, *results):
            if value.shape is not None:
                value.shape = ir.Shape(list(map(renamed, value.shape)))


def bound_arguments(module: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(module.forward).bind(*args).arguments)
    except TypeError as error:
        raise ExportError(f"args does not fit the module's forward: {error}.") from error


def _filled(given: Sequence[str], own: Sequence[str]) -> list[str]:
    return [*given, *own[len(given) :]]


def _check_list(argument: str, names: Sequence[str]) -> None:
    if isinstance(names, str) or len(set(names)) != len(names):
        raise ExportError(f"{argument}= takes a list of different names, not {names!r}.")
