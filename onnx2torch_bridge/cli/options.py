"""Arguments and options that several commands take."""

import re
from typing import Annotated

import typer

from ..errors import InputError

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://org/repo/file.onnx.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="A .npy, .npz or .pb file, a data set's folder, NAME=FILE or NAME=[1,2]. "
        "Inputs that are left out are made up.",
    ),
]
Dim = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", metavar="NAME=SIZE", help="An open size, as batch=4, or a shape, as x=1x3x48x320."
    ),
]
Seed = Annotated[
    int,
    typer.Option(metavar="N", min=0, max=2**32, help="Seeds made-up inputs and random operators."),
]
Device = Annotated[str, typer.Option(metavar="NAME", help="Where to run, such as cpu or cuda.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Optimize = Annotated[bool, typer.Option("--optimize", help="Use the faster copy for inference.")]
DynamicBatch = Annotated[
    bool, typer.Option("--dynamic-batch", help="Free a batch size that is baked in.")
]
DynamicAxes = Annotated[
    list[str] | None,
    typer.Option(
        "--dynamic-axes",
        metavar="INPUT=AXIS:NAME,...",
        help="Sizes that may vary, as x=0:batch,2:height. Repeat it for each input.",
    ),
]
Value = Annotated[
    list[str] | None,
    typer.Option("--value", metavar="NAME", help="Give this ONNX value in place of the outputs."),
]


def parse_dynamic_axes(texts: list[str] | None) -> dict[str, dict[int, str]]:
    axes: dict[str, dict[int, str]] = {}
    for text in texts or ():
        name, _, entries = text.rpartition("=")
        for entry in entries.split(","):
            found = re.fullmatch(r" *(-?\d{1,3}):([^\s:]+) *", entry)
            if not name or not found:
                raise InputError(
                    f"--dynamic-axes takes INPUT=AXIS:NAME, as x=0:batch,2:height, not {text!r}."
                )
            if axes.setdefault(name, {}).setdefault(int(found[1]), found[2]) != found[2]:
                raise InputError(f"--dynamic-axes gives axis {found[1]} of {name!r} two names.")
    return axes


def parse_dims(texts: list[str] | None) -> dict[str, int | tuple[int, ...]]:
    dims: dict[str, int | tuple[int, ...]] = {}
    for text in texts or ():
        name, _, value = text.rpartition("=")
        sizes = value.replace(",", "x").split("x")
        if not name or not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise InputError(f"--dim takes NAME=SIZE, as batch=4 or x=1x3x48x320, not {text!r}.")
        dims[name] = int(value) if len(sizes) == 1 else tuple(map(int, sizes))
    return dims
