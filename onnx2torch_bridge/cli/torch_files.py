"""Writes and opens PyTorch's own kinds of file."""

import inspect
import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..errors import BridgeError, ExportError, InputError, brief
from ..exporting import export
from ..module.converted import ConvertedModule
from ..onnx_export.tracing import quietly
from ..passes.samples import Feeds
from ..reading.arrays import torch_inputs
from ..reading.tensors import from_numpy
from ..validation.data_sets import read_npy


class _PatientFile(io.BufferedWriter):
    """Keeps a failure to write until it is closed: torch's zip writer would abort the process."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            if self.failure is None:
                super().write(content)
        except OSError as error:
            self.failure = error
        return memoryview(content).nbytes

    def flush(self) -> None:
        try:
            super().flush()
        except OSError as error:
            self.failure = error

    def __exit__(self, *_: object) -> None:
        self.close()
        if self.failure is not None:
            raise self.failure


def _write_module(module: ConvertedModule, path: Path) -> None:
    with _PatientFile(io.FileIO(path, "w")) as file:
        torch.save(module, file)


def _write_weights(module: ConvertedModule, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_model

    try:
        save_model(module, str(path))
    except SafetensorError as error:
        raise OSError(brief(error)) from error


WRITERS: dict[str, Callable[[ConvertedModule, Path], None]] = {
    "module": _write_module,
    "weights": _write_weights,
}


def write_program(module: ConvertedModule, feeds: Feeds, path: Path) -> dict[str, list[int | str]]:
    """Returns the shapes that the program takes, with symbols for the sizes that may vary."""
    arguments = tuple(torch_inputs(module.signature, feeds, torch.device("cpu")).values())
    try:
        with quietly():
            program = torch.export.export(module, arguments, dynamic_shapes=module.dynamic_shapes)
            with _PatientFile(io.FileIO(path, "w")) as file:
                torch.export.save(program, file)
    except OSError:
        raise
    except Exception as error:  # torch.export's errors share no base.
        raise ExportError(
            f"torch.export cannot capture this model; a .pt file or source code can: {brief(error)}"
        ) from error
    return _input_shapes(program)


def _input_shapes(program: torch.export.ExportedProgram) -> dict[str, list[int | str]]:
    nodes = program.graph.find_nodes(op="placeholder")
    return {
        node.name: [size if isinstance(size, int) else str(size) for size in node.meta["val"].shape]
        for node in nodes
        if node.name in program.graph_signature.user_inputs and isinstance(node.meta["val"], Tensor)
    }


def export_file(
    source: Path,
    target: Path,
    examples: Sequence[Path],
    opset: int | None,
    axes: dict[str, dict[int, str]],
    check: bool,
) -> None:
    opened = _open(source)
    arguments = tuple(from_numpy(read_npy(path)) for path in examples) or None
    naming: dict[str, Any] = {"dynamic_axes": axes}
    if isinstance(opened, torch.export.ExportedProgram):
        shapes = _input_shapes(opened)
        naming["input_names"] = list(shapes)
        naming["dynamic_axes"] = axes | {
            name: {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            | axes.get(name, {})
            for name, shape in shapes.items()
        }
        if opened.example_inputs is None:
            raise InputError(f"{str(source)!r} was saved without its example inputs.")
        opened = _Program(opened)
        arguments = arguments or opened.examples
    if arguments is None and not isinstance(opened, ConvertedModule):
        raise InputError(
            f"{str(source)!r} holds a {type(opened).__name__}, which has to be traced. "
            "Give its example inputs as .npy files."
        )
    export(opened, target, args=arguments, opset=opset, check=check, **naming)


def _open(path: Path) -> Any:
    shown = repr(str(path))
    if not zipfile.is_zipfile(path):
        raise InputError(f"{shown} is not a saved module or a .pt2 program.")
    try:
        with quietly(), path.open("rb") as file:
            if path.suffix.lower() == ".pt2":
                return torch.export.load(file)
            opened = torch.load(file, map_location="cpu", weights_only=False)
    except BridgeError:
        raise
    except Exception as error:  # Unpickling can raise anything.
        raise InputError(f"Cannot open {shown}: {brief(error)}") from error
    if not isinstance(opened, nn.Module) or isinstance(opened, torch.jit.ScriptModule):
        raise InputError(
            f"{shown} holds a {type(opened).__name__}, not a module. "
            "Save the whole module, with torch.save(model, path)."
        )
    return opened


class _Program(nn.Module):
    """A program as an ordinary module, which takes its tensors in a flat row."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.training = False
        self.program = program.module()
        self.leaves, self.structure = pytree.tree_flatten(program.example_inputs)
        self.examples = tuple(leaf for leaf in self.leaves if isinstance(leaf, Tensor))
        # torch.export matches open sizes to parameters, so each tensor needs one of its own.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        forward: Any = lambda *tensors: self._call(tensors)  # noqa: E731
        forward.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind) for name in _input_shapes(program)]
        )
        self.forward = forward

    def train(self, mode: bool = True) -> Self:
        """A program was captured in one mode, and refuses to be given another."""
        return self

    def _call(self, tensors: Sequence[Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return self.program(*args, **kwargs)
