"""The rewrites, one a file. Each takes a graph as `graphs.py` describes it, and edits it."""

from collections.abc import Callable

from torch import fx

from ..options import Options
from .activations import recognise_activations
from .affine import fold_affine_steps
from .constants import fold_constants
from .duplicates import merge_duplicates
from .epilogues import fuse_epilogues
from .in_place import work_in_place
from .layers import recognise_layers
from .precision import lower_precision
from .projections import merge_projections

REWRITES: tuple[Callable[[fx.Graph, Options], None], ...] = (
    fold_constants,
    merge_duplicates,
    recognise_layers,
    recognise_activations,
    fold_affine_steps,
    fuse_epilogues,
    merge_projections,
    lower_precision,
    work_in_place,
)
