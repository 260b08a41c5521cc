"""Shows text that came from a file."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Spells out control characters, so that the text is one line and no terminal obeys it."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def plain_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
