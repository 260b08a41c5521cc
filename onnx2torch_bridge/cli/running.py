"""Runs a command, and turns a refusal into one line and an exit code."""

import sys
import traceback
from collections.abc import Sequence

import typer

from ..errors import BridgeError, printable

MISMATCH = 1
BAD_INPUT = 2
FAULT = 3

OWNS_PROCESS = "owns_process"
"""The key in a context's `obj` of whether the shell started the command, and not Python code."""


def make_app() -> typer.Typer:
    # Help drawn by rich takes longer to import than all the rest.
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def run(app: typer.Typer, program: str, arguments: Sequence[str] | None) -> int:
    facts = {OWNS_PROCESS: arguments is None}
    try:
        code = typer.main.get_command(app).main(
            arguments, program, standalone_mode=False, obj=facts
        )
    except typer.TyperException as error:
        message = f"{error.format_message()} See '{program} --help'."
    except (BridgeError, OSError) as error:
        message = str(error)
    except Exception:
        # A fault of ours. Left to Python it would exit with 1, which reads as a mismatch.
        print(*map(printable, traceback.format_exc().split("\n")), sep="\n", file=sys.stderr)
        return FAULT
    else:
        return int(code or 0)
    print(f"error: {one_line(message)}", file=sys.stderr)
    return BAD_INPUT


def one_line(message: str) -> str:
    return printable(" ".join(line.strip() for line in message.split("\n")))
