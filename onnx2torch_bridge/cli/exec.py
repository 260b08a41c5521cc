"""The exec command."""

import os
import shutil
import subprocess
import sys
from typing import Annotated

import typer

from ..errors import InputError
from .running import OWNS_PROCESS

SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}
"""Whatever follows the program's name is the program's own."""


def exec_program(
    context: typer.Context,
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="PROGRAM",
            help="A script, -m MODULE, or an installed command, and then its arguments.",
        ),
    ],
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Where to run, whatever providers the program asks for."),
    ] = None,
) -> int:
    """Run a program with PyTorch in place of onnxruntime.

    Its worker processes are included. The exit code is the program's.
    """
    from ..runtime.installing import environment_for

    command = _command(program)
    if device not in (None, "cpu"):
        from ..conversion import usable_device

        usable_device(device)
    imports = context.find_root().params["modules"] or ()
    environment = environment_for(device, [name.removesuffix(".py") for name in imports])
    if os.name == "posix" and context.obj[OWNS_PROCESS]:
        # Replacing this process leaves signals and the exit status to the program.
        sys.stdout.flush()
        os.execve(command[0], command, environment)
    return subprocess.call(command, env=environment)


def _command(program: list[str]) -> list[str]:
    name = program[0]
    if name.startswith("--"):
        raise InputError(f"exec has no option {name!r}.")
    installed = None if name.endswith(".py") else shutil.which(name)
    if installed:
        return [installed, *program[1:]]
    if name.startswith("-") or os.path.exists(name):
        return [sys.executable, *program]
    raise InputError(f"There is no script or command {name!r}.")
