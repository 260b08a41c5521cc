"""Prints results: drawn on a terminal, plain in a pipe. Text is never read as markup."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import printable
from ..validation.text import plain_table


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], styles: Mapping[str, str]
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
        fitting = (style for word, style in styles.items() if text.startswith(word))
        return Text(printable(text), next(fitting, "") if heading == "Result" else "")

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(cell, headings, row))
    Console().print(table)


def print_line(text: str) -> None:
    _print_plain(printable(text))


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def _print_plain(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
