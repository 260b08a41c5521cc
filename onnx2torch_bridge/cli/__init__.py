"""The onnx2torch-bridge command. Each subcommand has a file, and imports torch only when run."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from ..errors import InputError, brief
from .convert import convert
from .exec import SETTINGS, exec_program
from .export import export
from .inspect import inspect
from .profile import profile
from .run import run_model
from .running import make_app, run
from .verify import verify

app = make_app()
app.command()(inspect)
app.command("run")(run_model)
app.command()(convert)
app.command()(export)
app.command()(verify)
app.command()(profile)
app.command("exec", context_settings=SETTINGS)(exec_program)


@app.callback()
def _overview(
    modules: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="First import a module that registers operators."
        ),
    ] = None,
) -> None:
    """Turn ONNX models into PyTorch modules, and check them.

    Exits with 0 for success, 1 for a mismatch and 2 for bad input.
    """
    for name in modules or ():
        if "" not in sys.path:
            sys.path.append("")
        try:
            import_module(name.removesuffix(".py"))
        except (ImportError, TypeError, ValueError) as error:
            raise InputError(f"Cannot import {name!r}: {brief(error)}.") from error


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        # The process is ours. Importing torch makes a million objects that live until the end, and
        # scanning them, on the way and again at exit, takes a third of a short command's time.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
    return run(app, "onnx2torch-bridge", arguments)
