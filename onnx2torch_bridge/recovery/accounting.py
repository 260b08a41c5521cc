"""Says what became of each weight, and which ones the comparison of outputs does not vouch for."""

from collections.abc import Callable, Iterator

import torch

from .expressions import Weight
from .filling import Filling
from .report import listed


def doubts(filling: Filling, influence: int, changes_outputs: Callable[[], bool]) -> Iterator[str]:
    """Why outputs that match may do so only on these inputs.

    `influence` holds the weights that the outputs depend on. `changes_outputs` runs the module.
    """
    parameters = [each for each in filling.weights if each.is_parameter and each.tensor.numel()]
    if unfilled := [each for each in parameters if each.bit & influence and not each.version]:
        yield f"The outputs depend on {_names(unfilled)}, for which the file has no values."
    unreached = [each for each in parameters if not each.bit & (filling.applied | influence)]
    for layer in sorted(filling.branching_layers):
        prefix = f"{layer}." if layer else ""
        if skipped := [each for each in unreached if each.names[0].startswith(prefix)]:
            yield f"The module branches on its data, and args does not reach {_names(skipped)}."
    sizes = {weight.tensor.numel() for weight in _unused_in_file(filling)}
    neutral = [each for each in filling.neutral if each.bit & influence]
    if missed := [each for each in (*neutral, *unreached) if each.tensor.numel() in sizes]:
        yield f"The file has weights that may be {_names(missed)}, but args does not show it."
    for guess in filling.guesses:
        counted = [each for each in guess if each.bit & influence and each.version]
        if counted and not _shows(counted, changes_outputs):
            for weight in counted:
                weight.derivation = "a guess, which args does not bear out"
            yield f"The file has no clear match for {_names(counted)}, and args hides the effect."


def _unused_in_file(filling: Filling) -> set[Weight]:
    used = {weight for use in filling.matcher.taken for weight in use.weights}
    learned = (each for each in filling.file.weights if each.is_parameter and each not in used)
    # A single value, or one that is repeated, may well be a constant of the program.
    return {each for each in learned if each.tensor.numel() and each.tensor.std(correction=0) > 0}


def _shows(weights: list[Weight], changes_outputs: Callable[[], bool]) -> bool:
    saved = [weight.tensor.detach().clone() for weight in weights]
    for weight, value in zip(weights, saved, strict=True):
        weight.tensor.data.add_(torch.rand_like(value) * (0.1 * value.abs().mean() + 0.01))
    try:
        return changes_outputs()
    finally:
        for weight, value in zip(weights, saved, strict=True):
            weight.tensor.data.copy_(value)


def _names(weights: list[Weight]) -> str:
    return listed(weight.names[0] for weight in weights)


def outcome(weight: Weight, filling: Filling, influence: int) -> tuple[str, str]:
    """The field of the report that it belongs in, and the remark."""
    if not weight.bit & influence:
        if weight.bit & filling.applied:
            return "left", "it bears only on outputs that the file lacks"
        if weight.names[0].endswith("num_batches_tracked"):
            return "left", "a count that ONNX does not keep"
        return "left", "not used on args, and so not checked"
    if not weight.version:
        return "left", "not found in the file; the outputs match on args with its own values"
    if not weight.is_complete:
        share = f"{int(weight.known.sum())} of {weight.tensor.numel()}"
        return "partial", f"the file has only {share} values"
    if weight.derivation:
        return "derived", weight.derivation
    return "filled", ", ".join(weight.sources)
