"""Each contestant's speed over onnxruntime's, as a dot for each model."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from .contestants import BFLOAT16, COMPILED, CONVERT, OPTIMIZE, RIVALS, RUNTIME
from .models import MODELS, SIZES
from .records import Record, rows
from .targets import quickest

_SERIES = (
    ("fastest other converter", RIVALS, "#777777", "x"),
    ("convert", [CONVERT], "#56B4E9", "o"),
    ("optimize", [OPTIMIZE], "#0072B2", "s"),
    ("compiled", [COMPILED], "#009E73", "D"),
    ("compiled, bfloat16", [BFLOAT16], "#E69F00", "^"),
)


def draw(records: Sequence[Record], file: Path) -> bool:
    """Returns whether there was anything to draw."""
    speeds = {key: row for key, row in rows(records, "speed").items() if quickest(row, [RUNTIME])}
    models = [model for model in MODELS.values() if any(name == model.name for name, _ in speeds)]
    if not models:
        return False
    figure = Figure(figsize=(10, 1.4 + 0.32 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(SIZES), sharex=True, sharey=True)
    for size, panel in zip(SIZES, panels, strict=True):
        found = [speeds.get((model.name, model.label(size) or ""), {}) for model in models]
        for order, (label, contestants, colour, marker) in enumerate(_SERIES):
            times = [(quickest(row, [RUNTIME]), quickest(row, contestants)) for row in found]
            ratios = [base / own if base and own else float("nan") for base, own in times]
            # Slightly apart, so that equal speeds do not hide one another.
            heights = [place + 0.1 * (order - 2) for place in range(len(models))]
            panel.scatter(ratios, heights, 26, colour, marker=marker, label=label, zorder=3)
        for place in range(0, len(models), 2):
            panel.axhspan(place - 0.5, place + 0.5, color="#f1f1f1", linewidth=0)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:.2g}x")
        panel.grid(axis="x", color="#dddddd")
        panel.spines[["top", "right"]].set_visible(False)
        panel.set(title=f"{size} inputs", xlabel="speed over onnxruntime's (right is faster)")
    names = [model.name + (" (held out)" if model.held_out else "") for model in models]
    panels[0].set(yticks=range(len(models)), yticklabels=names, ylim=(len(models) - 0.5, -0.5))
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.savefig(file, dpi=110)
    return True
