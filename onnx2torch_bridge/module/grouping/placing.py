"""Gives every node a stack, and everything in the state_dict its path."""

from collections import defaultdict

from torch import Tensor, fx, nn

from ...ir_tools.naming import Path, common_start, is_inside
from ...ops.base import BRIDGE, Op
from .layout import Folder, Frame, Layout, Member, Stack, is_host

_ADAPTERS = ("Cast", "Pad")
_LARGEST_COPY = 1 << 22
"""Bytes. Blocks share one constant, but moving the model to a device gives each a copy."""


def complete_stacks(layout: Layout) -> None:
    """A node without a scope goes where its weights' names say, else between its neighbours."""
    stacks = layout.stacks
    called = {frame.path for stack in set(stacks.values()) for frame in stack}
    for node in layout.members:
        if node.op == "call_module" and node not in stacks and (owner := _owner(layout, node)):
            paths = (owner[:depth] for depth in range(1, len(owner) + 1))
            stacks[node] = tuple(Frame(p) for p in paths if p in called or p == owner or not called)
    nodes = [node for node in layout.graph.nodes if node.op.startswith("call")]
    if not any(stacks.values()):
        stacks.update(dict.fromkeys(nodes, ()))
        return
    before = _enclosing(layout, nodes, backwards=False)
    after = _enclosing(layout, nodes, backwards=True)
    for node in nodes:
        if node not in stacks:
            around = [side[node] for side in (before, after) if node in side]
            stacks[node] = common_start(around or [()])


def _owner(layout: Layout, node: fx.Node) -> Path:
    if layout.members[node].claim:
        return layout.members[node].claim
    weights = (layout.members[each] for each in node.all_input_nodes if each.op == "get_attr")
    return next((each.claim[:-1] for each in weights if each.is_state and each.claim[:-1]), ())


def _enclosing(layout: Layout, nodes: list[fx.Node], *, backwards: bool) -> dict[fx.Node, Stack]:
    """For each node, the stack that holds its nearest producers with a scope, or such readers."""
    found: dict[fx.Node, Stack] = {}
    for node in reversed(nodes) if backwards else nodes:
        if node in layout.stacks:
            found[node] = layout.stacks[node]
            continue
        neighbours = node.users if backwards else node.all_input_nodes
        stacks = [
            found.get(each) if each.op.startswith("call") else ()
            for each in neighbours
            if each.op != "get_attr" and (is_host(node) or not is_host(each))
        ]
        if known := [stack for stack in stacks if stack is not None]:
            found[node] = common_start(known)
    return found


def place_state(layout: Layout, root: Folder) -> None:
    """Their paths are the keys of the state_dict, so they choose first."""
    for member in layout.unused:
        root.take(member.path)
    users: dict[Member, list[fx.Node]] = defaultdict(list)
    for node, member in layout.members.items():
        if member.is_state and not member.path:
            users[member] += [node] if node.op == "call_module" else node.users
    scopes = {
        member: common_start([_innermost(layout, node) for node in nodes] or [()])
        for member, nodes in users.items()
    }
    claims = {member: _honoured_claim(layout, member, scopes[member]) for member in users}
    filled = _filled_scopes(layout)
    if layout.from_torch:
        _keep_tied_layers_at_home(claims, {member: scope for scope, member in filled.items()})
    folders = {claim[:depth] for claim in claims.values() for depth in range(len(claim))}
    # Tied layers share a weight's name. The one that it was named after comes first.
    for member in sorted(users, key=lambda m: (not m.is_layer, claims[m] != scopes[m])):
        claim = claims[member]
        if claim in folders and claim:
            member.path = root.take((*claim, member.leaf)) if member.is_layer else ()
        elif claim and (root.is_free(claim) or not scopes[member]):
            member.path = root.take(claim)
    for member, scope in scopes.items():
        if not member.path and filled.get(scope) is member and root.is_free(scope):
            member.path = root.take(scope)
    for member, scope in scopes.items():
        member.path = member.path or root.take((*scope, member.leaf))


def _keep_tied_layers_at_home(claims: dict[Member, Path], homes: dict[Member, Path]) -> None:
    """T5's `encoder.embed_tokens` has the weight `shared.weight`, and must stay in its encoder.

    A scope that ends as the claim does is no true path: it is that module under another parent.
    """
    named = {
        member: home
        for member, home in homes.items()
        if member.is_layer and claims.get(member) and claims[member][-1] != home[-1]
    }
    outside = {claims[m] for m, home in named.items() if not is_inside(claims[m], home[:-1])}
    claims.update((member, ()) for member in named if claims[member] in outside)


def _innermost(layout: Layout, node: fx.Node) -> Path:
    stack = layout.stacks.get(node)
    return stack[-1].path if stack else ()


def _honoured_claim(layout: Layout, member: Member, scope: Path) -> Path:
    claim = member.claim
    if member.is_layer:  # A bias that the parent added has the parent's name.
        return () if layout.from_torch and is_inside(scope, claim) else claim
    # A plain name seldom means that the model itself held it, and passed it down to one block.
    is_own = layout.from_torch and isinstance(member.item, nn.Parameter)
    return (*scope, *claim) if len(claim) == 1 and not is_own else claim


def _filled_scopes(layout: Layout) -> dict[Path, Member]:
    """The scopes that were one layer in the original, and that layer."""
    inside: dict[Path, dict[Member, None]] = defaultdict(dict)
    for node, member in layout.members.items():
        if node.op == "call_module":
            inside[_innermost(layout, node)][member] = None
    outer = {scope[:depth] for scope in inside for depth in range(len(scope))} | {()}
    filled = {}
    for scope, members in inside.items():
        holders = [member for member in members if member.is_state]
        others = [member.item for member in members if not member.is_state]
        if scope in outer or len(holders) != 1:
            continue
        # A Keras layer includes its activation, which then stands beside it.
        if not others or (
            holders[0].is_layer and (not layout.from_torch or all(map(_adapts, others)))
        ):
            filled[scope] = holders[0]
    return filled


def _adapts(module: nn.Module) -> bool:
    """Whether it only fits a layer's input or output to it."""
    if not isinstance(module, Op):
        return False
    return module.moves_elements or module.onnx_op[0] == BRIDGE or module.onnx_op[1] in _ADAPTERS


def trim_stacks(layout: Layout, root: Folder) -> dict[fx.Node, Path]:
    """Drops the frames that cannot be blocks, as a layer has their path or lies outside them.

    Gives the dropped part of each node's scope, which its name can show.
    """
    leaves = {member.path for member in layout.members.values() if member.path}
    trimmed: dict[Stack, tuple[Stack, Path]] = {}
    dropped = {}
    for node, stack in layout.stacks.items():
        if stack not in trimmed:
            frames = [Frame(root.allowed(frame.path), frame.call) for frame in stack]
            kept = tuple(frame for frame in frames if not _lies_at(frame.path, leaves))
            rest = frames[-1].path[len(kept[-1].path) if kept else 0 :] if frames else ()
            trimmed[stack] = kept, rest
        stack, dropped[node] = trimmed[stack]
        if node in layout.members and (path := layout.members[node].path):
            stack = tuple(frame for frame in stack if is_inside(path, frame.path))
        layout.stacks[node] = stack
    layout.classes = {root.allowed(path): name for path, name in layout.classes.items()}
    return dropped


def _lies_at(path: Path, leaves: set[Path]) -> bool:
    return any(path[:depth] in leaves for depth in range(1, len(path) + 1))


def place_fetches(layout: Layout) -> None:
    """Each block fetches its own constants. A weight is fetched by a block that holds it."""
    for fetch in layout.graph.find_nodes(op="get_attr"):
        member = layout.members[fetch]
        is_large = isinstance(member.item, Tensor) and member.item.nbytes > _LARGEST_COPY
        homes: dict[Stack, fx.Node] = {}
        users = sorted(fetch.users)
        shared = common_start([layout.stacks.get(user, ()) for user in users] or [()])
        for user in users:
            home = shared if is_large and not member.path else layout.stacks.get(user, ())
            if member.path:
                home = tuple(frame for frame in home if is_inside(member.path, frame.path))
            if home not in homes:
                homes[home] = node = _fetch_again(layout, fetch, user) if homes else fetch
                layout.stacks[node] = home
            if homes[home] is not fetch:
                user.replace_input_with(fetch, homes[home])


def _fetch_again(layout: Layout, fetch: fx.Node, user: fx.Node) -> fx.Node:
    with layout.graph.inserting_before(user):
        node = layout.graph.node_copy(fetch)
    layout.members[node] = layout.members[fetch]
    return node
