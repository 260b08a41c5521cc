"""The rewrites, one a file. Each takes a graph as `graphs.py` describes it, and edits it."""

from collections.abc import Callable

from torch import fx

from ..options import Options
from .activations import recognise_activations
from .affine import fold_affine_steps
from .attention import stage_attention
from .batches import split_batches
from .block_products import pack_block_products
from .constants import fold_constants
from .decoding import shorten_decoding, shorten_token_products
from .duplicates import merge_duplicates
from .dynamic_int8 import fuse_dynamic_products
from .epilogues import fuse_epilogues
from .in_place import work_in_place
from .layouts import drop_layout_steps
from .packed_layers import recognise_layers
from .precision import lower_precision
from .projections import merge_projections
from .quantized_values import keep_levels
from .recurrent import pack_recurrent_layers
from .static_int8 import recognise_static_layers
from .tables import gather_before_dequantizing

REWRITES: tuple[Callable[[fx.Graph, Options], None], ...] = (
    drop_layout_steps,
    gather_before_dequantizing,
    recognise_static_layers,
    fold_constants,
    merge_duplicates,
    recognise_layers,
    recognise_activations,
    fuse_dynamic_products,
    keep_levels,
    pack_block_products,
    shorten_decoding,
    fold_affine_steps,
    fuse_epilogues,
    merge_projections,
    stage_attention,
    pack_recurrent_layers,
    lower_precision,
    shorten_token_products,
    work_in_place,
    split_batches,
)
