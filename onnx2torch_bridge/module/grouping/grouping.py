"""The steps of grouping, in order."""

from torch import fx

from ..steps import graph_of
from .assembly import assemble
from .calls import separate_calls
from .layout import Folder, Layout, reserved_in_blocks
from .nesting import CallsDiffer, Nesting
from .placing import complete_stacks, place_fetches, place_state, trim_stacks
from .recomputing import recompute_sizes, recompute_tensors


def group(layout: Layout, module: fx.GraphModule, reserved: frozenset[str]) -> None:
    """Gives an empty module its members and its graph. `reserved` names are not for members."""
    layout.stacks = {n: layout.stacks[n] for n in layout.graph.nodes if n in layout.stacks}
    root = Folder(reserved, reserved_in_blocks())
    complete_stacks(layout)
    place_state(layout, root)
    dropped = trim_stacks(layout, root)
    if has_scopes := any(layout.stacks.values()):
        separate_calls(layout)
        if not layout.keeps_order:
            recompute_tensors(layout)
        recompute_sizes(layout)
    place_fetches(layout)
    while True:
        nesting = Nesting(layout, root.copy() if has_scopes else root, dropped)
        try:
            steps = nesting.root_steps()
            break
        except CallsDiffer as error:
            for node, stack in layout.stacks.items():
                layout.stacks[node] = tuple(frame for frame in stack if frame.path != error.path)
    placed = nesting.placed | {member.path: member for member in layout.unused}
    assemble(module, placed, layout.classes)
    module.graph = graph_of(steps)
