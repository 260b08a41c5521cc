"""to_source(): from a module to a Python package."""

import os
import shutil
from pathlib import Path

from safetensors import SafetensorError
from torch import fx, nn

from ..atomic import drafting_folder
from ..errors import ExportError, brief
from . import support
from .classes import Classes
from .storing import save
from .survey import Survey
from .text import Import, import_lines
from .values import Values
from .vendoring import ship

_WEIGHTS, _CONSTANTS = "weights.safetensors", "constants.safetensors"

_INIT = '''\
"""A PyTorch model that was converted from ONNX. `load()` returns it, with its weights."""

from .model import Model, load

__all__ = ["Model", "load"]
'''
_DOCSTRING = '''\
"""Start at `Model`, near the end. `ops` holds the ONNX operators that torch has no match for."""
'''
_LOAD = f'''\
def load(device: torch.device | str = "cpu", *, strict: bool = True) -> Model:
    """The model with its weights, in eval mode. After adding or removing layers: strict=False."""
    model = Model()
    model.load_state_dict(ops.TensorFile(HERE / "{_WEIGHTS}").tensors(), strict=strict)
    return model.to(device).eval()
'''
_RUFF = """\
line-length = 100

[lint]
select = ["E", "F", "W", "I", "B", "UP"]
# Names come from the ONNX file, and may be any length or any letter.
ignore = ["E501", "E741"]
"""


def to_source(model: nn.Module, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a converted module as a package that needs only torch, numpy and safetensors.

    The package offers `load()` and a `Model` class with the module's paths and state_dict keys.

    Args:
        overwrite: Allows a folder that has files in it. Those with the names of the package's own
            are replaced, and the rest stay.
    """
    if not isinstance(model, fx.GraphModule):
        raise ExportError(f"to_source takes a converted model, not a {type(model).__name__}.")
    try:
        if not overwrite and Path(folder).is_dir() and any(Path(folder).iterdir()):
            raise ExportError(
                f"The folder {os.fspath(folder)!r} has files in it. Choose another, or pass "
                "overwrite=True."
            )
        _write(model, Path(folder))
    except (OSError, SafetensorError) as error:
        raise ExportError(f"Cannot write to {os.fspath(folder)!r}: {brief(error)}") from error


def _write(model: fx.GraphModule, folder: Path) -> None:
    values = Values()
    texts = {"model.py": _model_file(model, values), "__init__.py": _INIT, "ruff.toml": _RUFF}
    texts |= {f"ops/{name}": text for name, text in ship(values.shipped).items()}
    stores = {_WEIGHTS: model.state_dict(keep_vars=True)}
    if values.stored:
        stores[_CONSTANTS] = values.stored
    with drafting_folder(folder, overwrite=True) as stage:
        (stage / "ops").mkdir()
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8", newline="\n")
        for name, tensors in stores.items():
            save(tensors, stage / name)
            shutil.copymode(stage / "model.py", stage / name)  # safetensors makes it private.


def _model_file(model: fx.GraphModule, values: Values) -> str:
    classes = ["\n".join(lines) + "\n" for lines in Classes(values, Survey(model)).texts]
    reader = values.reference(support.TensorFile)
    constants = ["HERE = Path(__file__).parent"]
    if values.stored:
        constants.append(f'CONSTANTS = {reader}(HERE / "{_CONSTANTS}")')
    if values.uses_end:
        constants.append("END = 2**63 - 1  # How ONNX slices to the end of an axis.")
    imports = import_lines({*values.imports, Import("torch"), Import("pathlib", "Path")})
    head = "\n".join([_DOCSTRING, *imports, "", *constants, ""])
    return "\n\n".join([head, *classes, _LOAD])
