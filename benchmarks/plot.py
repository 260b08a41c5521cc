"""Each contestant's speed over onnxruntime's on random sizes, as a dot for each model."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .contestants import CONVERT, OPENVINO, OPTIMIZE, RUNTIME, SESSION
from .records import Record, rows
from .targets import quickest

_SERIES = (
    (SESSION, "#0072B2", "s"),
    (OPTIMIZE, "#009E73", "D"),
    (CONVERT, "#56B4E9", "o"),
    (OPENVINO, "#777777", "x"),
)


def draw(records: Sequence[Record], file: Path) -> bool:
    """Returns whether there was anything to draw."""
    found = {key: row for key, row in rows(records, "requests").items() if quickest(row, [RUNTIME])}
    if not found:
        return False
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(found)), layout="constrained")
    panel = figure.subplots()
    for order, (name, colour, marker) in enumerate(_SERIES):
        times = [(quickest(row, [RUNTIME]), quickest(row, [name])) for row in found.values()]
        ratios = [base / own if base and own else float("nan") for base, own in times]
        # Slightly apart, so that equal speeds do not hide one another.
        heights = [place + 0.15 * (order - 1.5) for place in range(len(found))]
        panel.scatter(ratios, heights, 26, colour, marker=marker, label=name, zorder=3)
    for place in range(0, len(found), 2):
        panel.axhspan(place - 0.5, place + 0.5, color="#f1f1f1", linewidth=0)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
    panel.xaxis.set_major_formatter("{x:.3g}x")
    panel.grid(axis="x", color="#dddddd")
    panel.spines[["top", "right"]].set_visible(False)
    panel.set(
        xlabel="speed over onnxruntime's (right is faster)",
        yticks=range(len(found)),
        yticklabels=[model for model, _ in found],
        ylim=(len(found) - 0.5, -0.5),
    )
    figure.legend(loc="outside upper center", ncols=len(_SERIES), frameon=False)
    figure.savefig(file, dpi=110)
    return True
