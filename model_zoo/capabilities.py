"""python -m model_zoo.capabilities"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from onnx2torch_bridge.cli.running import make_app, run
from onnx2torch_bridge.errors import InputError, brief

from . import abilities
from .downloads import Store, default_cache
from .markdown import table_lines, table_row
from .subjects import Subject, real_models
from .suite import RECIPES, built_folder

_ROOT = Path(__file__).parents[1]
_PAGE = _ROOT / "model_zoo/results.md"
_HEADINGS = ("Model", *abilities.CHECKS)
_TITLE = "## Model by capability"

app = make_app()


@app.command()
def tabulate(
    models: Annotated[
        list[str] | None, typer.Argument(help="The rows to renew.  [default: all]")
    ] = None,
    shared: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Holds zoo/ and models/.")
    ] = _ROOT.parent / "shared",
) -> None:
    """Try what torch can do with each model, and write the table in model_zoo/results.md."""
    folders: dict[str, Callable[[], Path]] = {
        "minilm": partial(built_folder, "minilm", RECIPES["minilm"][0], Store(default_cache()))
    }
    folders |= {folder.name: partial(Path, folder) for folder in real_models(shared)}
    if unknown := sorted(set(models or ()) - folders.keys()):
        raise InputError(f"There are no models {unknown}; there are {list(folders)}.")
    for name in models or folders:
        subject = Subject.of(folders[name]())
        cells = [_cell(name, title, subject) for title in abilities.CHECKS]
        row = table_row([name, *cells])
        print(row, flush=True)
        _put_row(row, list(folders))


def _cell(name: str, title: str, subject: Subject) -> str:
    checks = [abilities.CHECKS[title]]
    if title == "compile":
        checks.append(partial(abilities.compiles, fullgraph=False))
    for check in checks:
        try:
            return check(subject)
        except Exception as error:  # Any failure is a finding for the table.
            print(f"{name}, {title}: {brief(error.__cause__ or error)}", file=sys.stderr)
    return "**no**"


def _put_row(row: str, order: list[str]) -> None:
    lines = _PAGE.read_text().split("\n")
    section = range(lines.index(_TITLE), len(lines))
    start = next(index for index in section if lines[index].startswith("| Model |"))
    end = lines.index("", start)
    rows = {line.split()[1]: line for line in (*lines[start + 2 : end], row)}
    lines[start:end] = [*table_lines(_HEADINGS, []), *(rows[n] for n in order if n in rows)]
    _PAGE.write_text("\n".join(lines))


if __name__ == "__main__":
    sys.exit(run(app, "python -m model_zoo.capabilities", None))
