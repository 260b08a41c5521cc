"""Finds the first layer at which the module parts from the file."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

_LEAST_JUMP = 2e-6
_JUMP = 10
"""How many times further off than the values before it a value must be, to be more than noise."""


class Sighting(NamedTuple):
    """An activation of the module: a layer's result, or a product's input."""

    layer: str
    distance: float
    """To the nearest of the file's activations."""
    depends_on: int
    is_input: bool


def first_difference(sightings: Sequence[Sighting], weights: int, lacking: Collection[str]) -> str:
    """Looks only at what was computed from `weights`, which the wrong output depends on.

    The file may lack a layer's result because it fuses layers, but it has each product's input.
    So the culprit begins the run of unknown values that ends at the first unknown input,
    unless the layer before that run is `lacking` a step that the file has.
    """
    limit, suspect = _LEAST_JUMP, None
    unfinished = None
    for each in sightings:
        if each.depends_on & ~weights:
            continue
        if each.distance <= limit:
            suspect, unfinished = None, each.layer if each.layer in lacking else None
            limit = max(limit, _JUMP * each.distance) if each.is_input else limit
            continue
        suspect = each.layer if suspect is None else suspect
        if each.is_input:
            break
    return unfinished or suspect or ""
