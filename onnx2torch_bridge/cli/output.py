"""Prints results: drawn on a terminal, plain in a pipe. Text is never read as markup."""

import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..errors import printable
from ..validation.text import plain_table


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], styles: Mapping[str, str] | None = None
) -> None:
    """`styles` colours the cells under "Result" by the word that they begin with."""
    if not sys.stdout.isatty():
        _print_plain(plain_table(headings, rows))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    def cell(heading: str, text: str) -> Text:
        fitting = (style for word, style in (styles or {}).items() if text.startswith(word))
        return Text(printable(text), next(fitting, "") if heading == "Result" else "")

    columns = (Column(heading, overflow="fold") for heading in headings)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(cell, headings, row))
    Console().print(table)


def print_facts(facts: Sequence[tuple[str, str]]) -> None:
    """Labels, and their values in a column beside them."""
    width = max(len(label) for label, _ in facts)
    for label, value in facts:
        print_line(f"{label:{width}}  {value}")


def print_line(text: str) -> None:
    line, width = printable(text), shutil.get_terminal_size().columns
    if sys.stdout.isatty():
        line = textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
    _print_plain(line)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


@contextmanager
def showing_progress() -> Iterator[Callable[..., None]]:
    """Gives a function of (what is being done, parts done, parts in all). Silent in a pipe."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Starting", total=None)

        def show(doing: str, done: int = 0, total: int = 0) -> None:
            bar.tasks[0].total = total or None  # `update` cannot take a total away.
            bar.update(task, description=doing, completed=done)

        yield show


def _print_plain(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
