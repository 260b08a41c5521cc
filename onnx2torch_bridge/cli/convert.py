"""onnx2torch-bridge convert"""

from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from .options import Dim, DynamicAxes, DynamicBatch, Inputs, Json, Model, Value, parse_dynamic_axes
from .output import print_json, print_line, showing_progress

_FORMS = {
    "": "source",
    ".pt2": "program",
    ".pt": "module",
    ".pth": "module",
    ".safetensors": "weights",
}
_ADVICE = {
    "source": "Import it as a package, and call its load().",
    "program": "torch.export.load(path).module() opens it.",
    "module": "torch.load(path, weights_only=False) opens it, with this package installed.",
    "weights": "safetensors.torch.load_model(bridge.convert(model), path) reads it.",
}


def convert(
    model: Model,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="A folder for source code, NAME.pt2 for a torch.export program, NAME.pt for a "
            "saved module, or NAME.safetensors for the weights.",
        ),
    ],
    inputs: Inputs = None,
    dim: Dim = None,
    value: Value = None,
    dynamic_axes: DynamicAxes = None,
    dynamic_batch: DynamicBatch = False,
    as_json: Json = False,
) -> None:
    """Write a model as source code, a program, a module or weights.

    A .pt2 program is traced on example inputs. Open sizes stay open, unless they are 0 or 1 there.
    Opening a .pt or .pt2 file runs code; opening a .safetensors file does not.
    """
    path = Path(output)
    form = "source" if output.endswith(("/", "\\")) else _FORMS.get(path.suffix.lower())
    if form is None:
        raise InputError(
            f"{output!r} names no known form. Give a folder (NAME/), or a name that ends in "
            ".pt2, .pt or .safetensors."
        )
    if form != "program" and (inputs or dim):
        raise InputError("Example inputs and --dim are for tracing a .pt2 program only.")
    freed = {
        "dynamic_axes": parse_dynamic_axes(dynamic_axes) or None,
        "dynamic_batch": dynamic_batch,
    }
    with showing_progress() as progress:
        from ..atomic import check_target, drafting
        from ..codegen.package import to_source
        from . import torch_files
        from .loading import keep_off, load

        check_target(path, is_folder=form == "source")
        keep_off(path, inputs or ())
        progress("Converting")
        loaded = load(model, "cpu", path, outputs=value or None, **freed)
        progress("Tracing" if form == "program" else "Writing")
        shapes = {}
        if form == "source":
            to_source(loaded.module, path)
        elif form == "program":
            feeds = loaded.run(inputs, dim, 0).feeds
            with drafting(path) as draft:
                shapes = torch_files.write_program(loaded.module, feeds, draft)
        else:
            with drafting(path) as draft:
                torch_files.WRITERS[form](loaded.module, draft)
    if as_json:
        print_json({"path": output, "form": form} | ({"inputs": shapes} if shapes else {}))
    else:
        print_line(f"Wrote {output}. {_ADVICE[form]}")
        for name, shape in shapes.items():
            sizes = ", ".join(str(size) if isinstance(size, int) else "any" for size in shape)
            print_line(f"  It takes {name}: [{sizes}]")
