"""Tables for the pages that these commands write."""

from collections.abc import Iterable, Sequence


def table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [table_row(row) for row in (headings, ["---"] * len(headings), *rows)]
