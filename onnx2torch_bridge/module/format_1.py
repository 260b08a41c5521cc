"""Opens what was stored in format 1: saved modules, and state_dicts.

Format 1 had one flat graph, fewer stock layers and other rules for paths. A saved module is grouped
into blocks, and keeps its paths. For a state_dict, which may come without a version, conversion
notes what format 1 made of the graph. Its keys are worked out from the notes when one is loaded.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

import onnx_ir as ir
from torch import Tensor, fx, nn

from ..ir_tools.cleanup import is_result
from ..ir_tools.editing import (
    STOCK,
    Constant,
    apply_moves,
    convention_of,
    is_op,
    traits_of,
)
from ..ir_tools.naming import (
    INLINER_PREFIX,
    Path,
    as_path,
    is_inside,
    leaf_name,
    path_of_layer,
    path_of_tensor,
)
from ..ops.base import Slot
from ..ops.ml.tables import Tabled
from ..passes.folding import is_quantised
from .blocks import Container
from .grouping.grouping import group
from .grouping.layout import Folder, Frame, Layout, Member, is_host, reserved_in_blocks
from .origin import ELEMENT_TYPE, ORIGIN

_LAYER_TENSORS = ("weight", "bias", "running_mean", "running_var")
_MEMBERS = ("_parameters", "_buffers", "_modules")
_COUNTER = "num_batches_tracked"
_HOST_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs", "Min", "Max", "Floor", "Ceil", "Sqrt"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not", "Cast"),
    *("Where", "ReduceProd", "ConstantOfShape"),
)
_FOLDED = frozenset(_HOST_ARITHMETIC) | {
    *("Slice", "Split", "Concat", "Gather", "Expand", "Tile", "Range", "CastLike", "Pow"),
    *("Reciprocal", "Exp", "Log", "ReduceSum", "ReduceMax", "ReduceMin"),
}
"""What any other operator makes of constants was computed on each call, and so not stored."""
_RESERVED_INSIDE = frozenset(dir(nn.Module()))
_NUMBERED_CONSTANT = re.compile(r"(.*constant)(?:_(\d+))?")


class Notes:
    """The members that format 1 made of a graph whose first stock layers were just recognised.

    A member is [kind, scope, leaf, claim, content]. A layer's content is the numbers of its
    tensors, a tensor's is its own number or None, and an operator's is each subgraph's members.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self._numbers: dict[Constant, int] = {}
        self._on_host: set[ir.Value] = set()
        self._was_state = cache(_was_state)  # Every layer may read one constant.
        self._members = self._of_graph(graph)

    def finish(self, module: nn.Module, origins: Mapping[int, Constant]) -> str:
        """`origins` has the constant behind each of the module's tensors, by its id."""
        sources: dict[str, Any] = {}
        tensors = (
            named(remove_duplicate=False)
            for named in (module.named_parameters, module.named_buffers)
        )
        for key, tensor in chain(*tensors):
            constant = origins.get(id(tensor))
            if (
                constant is not None
                and constant.source in self._numbers
                and constant.folded_from <= _FOLDED
            ):
                sources[key] = [self._numbers[constant.source], constant.moves]
            elif constant is not None:
                sources[key] = None
        return json.dumps([self._members, sources])

    def _of_graph(self, graph: ir.Graph) -> list[Any]:
        members: list[Any] = []
        layers: dict[tuple[Any, ...], list[Any]] = {}
        fetched: set[Constant] = set()
        for node in graph:
            if self._runs_on_host(node):
                self._on_host.update(node.outputs)
            elif _was_layer(node):
                members += self._of_tensors(node, fetched) + self._of_layer(node, layers)
            else:
                inner = {
                    name: self._of_graph(given.value)
                    for name, given in node.attributes.items()
                    if given.type == ir.AttributeType.GRAPH
                }
                members += self._of_tensors(node, fetched)
                if not is_result(node):
                    members.append(["operator", _scope(node), leaf_name(node.op_type), (), inner])
        return members

    def _of_tensors(self, node: ir.Node, fetched: set[Constant]) -> list[Any]:
        members = []
        for constant in self._state_of(node):
            if constant not in fetched:
                fetched.add(constant)
                leaf = "weight" if constant.trainable else "constant"
                number = self._number(constant)
                members.append(["tensor", _scope(node), leaf, _claim(constant), number])
        for constant, slot in _constant_operands(node):
            # A named constant was not stored, but its path could push a layer from its scope.
            is_new = constant.from_initializer and constant not in fetched
            if is_new and slot is Slot.TENSOR and len(claim := _claim(constant)) > 1:
                fetched.add(constant)
                members.append(["tensor", _scope(node), "constant", claim, None])
        return members

    def _state_of(self, node: ir.Node) -> list[Constant]:
        """The constants that format 1 kept in the state_dict, but for those that a layer holds."""
        return [
            constant
            for constant, slot in _constant_operands(node)
            if slot in (Slot.TENSOR, Slot.FIXED) and self._was_state(constant)
        ]

    def _runs_on_host(self, node: ir.Node) -> bool:
        variables = [value for value in node.inputs if value and not isinstance(value, Constant)]
        if not variables or not self._on_host.issuperset(variables) or self._state_of(node):
            return is_op(node, "Shape", "Size")
        return traits_of(node).moves_elements or is_op(node, "Shape", "Size", *_HOST_ARITHMETIC)

    def _of_layer(self, node: ir.Node, layers: dict[tuple[Any, ...], list[Any]]) -> list[Any]:
        held = node.inputs[1:]
        if not held:
            return [["operator", _scope(node), leaf_name(node.op_type), (), {}]]
        key = (node.op_type, *held, *(repr(given.value) for given in node.attributes.values()))
        is_new = key not in layers
        if is_new:  # Each layer had statistics of its own.
            layers[key] = [
                *held[:2],
                *(each.moved() for each in held[2:] if isinstance(each, Constant)),
            ]
        for index, tensor in enumerate(layers[key][2:], 3):
            node.replace_input_with(index, tensor)
        numbers = [None if each is None else self._number(each) for each in layers[key]]
        claim = path_of_layer(list(filter(_had_path, held[:2])))
        member = ["layer", _scope(node), leaf_name(node.op_type), claim, numbers]
        return [member] * is_new

    def _number(self, constant: Constant) -> int:
        constant.source, constant.moves = constant, ()
        return self._numbers.setdefault(constant, len(self._numbers))


def _was_layer(node: ir.Node) -> bool:
    held = (each for each in node.inputs[1:] if isinstance(each, Constant))
    return node.domain == STOCK and all(each.folded_from <= _FOLDED for each in held)


def _constant_operands(node: ir.Node) -> list[tuple[Constant, Slot]]:
    """Without those that a layer holds."""
    operands = enumerate(node.inputs[:1] if _was_layer(node) else node.inputs)
    return [(each, _slot(node, index)) for index, each in operands if isinstance(each, Constant)]


def _was_state(constant: Constant) -> bool:
    return constant.folded_from <= _FOLDED and (
        (constant.trainable and (constant.role_is_final or constant.tensor.numel() > 1))
        or is_quantised(constant)
        or any(_slot(*use) is Slot.FIXED for use in constant.uses())
    )


def _slot(node: ir.Node, index: int) -> Slot:
    if node.domain == STOCK:  # A norm's statistics follow its weight and bias.
        return Slot.FIXED if index > 2 else Slot.TENSOR
    takes = convention_of(node)
    return Slot.TENSOR if takes is None else takes.slot(index)


def _scope(node: ir.Node) -> str:
    """As dotted text, which is not yet made safe."""
    if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
        return str(("", *re.findall(r"'([^']*)'", scopes)[:-1])[-1])
    parts = [part for part in INLINER_PREFIX.sub("", node.name or "").split("/")[:-1] if part]
    pairs = zip(parts, [*parts[1:], ""], strict=False)
    return ".".join(part for part, following in pairs if not following.startswith(part + "."))


def _keys(members: list[Any], reserved: frozenset[str]) -> list[tuple[str, int]]:
    """Each key of a format 1 state_dict, with the number of its tensor."""
    keys = []
    for (kind, *_, content), path in zip(members, _paths(members, reserved), strict=True):
        key = ".".join(path)
        if kind == "tensor":
            keys += [] if content is None else [(key, content)]
        elif kind == "layer":
            named = zip(_LAYER_TENSORS, content, strict=False)
            keys += [(f"{key}.{name}", number) for name, number in named if number is not None]
        else:
            for name, inner in content.items():
                keys += [(f"{key}.{name}.{rest}", n) for rest, n in _keys(inner, reserved)]
    return keys


def _had_path(value: ir.Value | None) -> bool:
    """Format 1 took a name with a hyphen for one that an exporter made up."""
    name = value.original_name if isinstance(value, Constant) else None
    return "-" not in INLINER_PREFIX.sub("", name or "-")


def _claim(constant: Constant) -> Path:
    return path_of_tensor(constant.original_name) if _had_path(constant) else ()


def _paths(members: list[Any], reserved: frozenset[str]) -> list[Path]:
    root = Folder(reserved, _RESERVED_INSIDE)
    kinds, leaves = [member[0] for member in members], [member[2] for member in members]
    scopes = [as_path(member[1].split(".")) for member in members]
    claims = [tuple(member[3]) for member in members]
    layers_first = sorted(range(len(members)), key=lambda index: kinds[index] != "layer")
    modules = [index for index in layers_first if kinds[index] != "tensor"]
    layers_in = Counter(scopes[index] for index in modules if kinds[index] == "layer")
    modules_in = Counter(scopes[index] for index in modules)
    outer = {scope[:depth] for scope in modules_in for depth in range(len(scope))}
    owned = {claims[index] for index in modules if claims[index] == scopes[index]}
    paths: list[Path] = [()] * len(members)
    for index in layers_first:
        claim = claims[index]
        if claim and not (claim in owned and scopes[index] not in ((), claim)):
            paths[index] = root.take(claim)
    for index in modules:
        scope = scopes[index]
        is_alone = (layers_in if kinds[index] == "layer" else modules_in)[scope] == 1
        if not paths[index] and scope and is_alone and scope not in outer and root.is_free(scope):
            paths[index] = root.take(scope)
    return [
        path or root.take((*scope, leaf))
        for path, scope, leaf in zip(paths, scopes, leaves, strict=True)
    ]


def _renumbered(keys: list[tuple[str, int]], given: Mapping[str, Any]) -> list[tuple[str, int]]:
    """`constant_7` counted constants outside the state_dict too, so only their order is known."""
    stored: dict[str, list[str]] = {}
    found = filter(None, map(_NUMBERED_CONSTANT.fullmatch, given))
    for match in sorted(found, key=lambda match: int(match[2] or 0), reverse=True):
        stored.setdefault(match[1], []).append(match[0])
    matches = [_NUMBERED_CONSTANT.fullmatch(key) for key, _ in keys]
    counts = Counter(match[1] for match in matches if match)
    whole = {stem for stem, count in counts.items() if len(stored.get(stem, ())) == count}
    return [
        (stored[match[1]].pop() if match and match[1] in whole else key, number)
        for (key, number), match in zip(keys, matches, strict=True)
    ]


def migrate_state_dict(
    module: nn.Module,
    notes: str,
    given: dict[str, Any],
    version: int | None,
    reserved: frozenset[str],
) -> None:
    """If `given` is in format 1, brings it up to date in place.

    What format 1 left out of the state_dict keeps the value that it has in the module.
    """
    members, sources = json.loads(notes)
    own = module.state_dict()
    added = {
        key: value
        for key, value in own.items()
        if sources.get(key, ()) is None or _holds_attributes(module, key)
    }
    # Every other module says that its state_dict has version 1, and safetensors has no version.
    fit = _fit(given, own)
    if fit == len(own) and (added or version is None):
        return
    sources = {key: source for key, source in sources.items() if source and key in own}
    migrated = _migrated(given, _renumbered(_keys(members, reserved), given), sources)
    if _fit(migrated, own) >= fit:
        counters = {key: value for key, value in own.items() if key.endswith(_COUNTER)}
        given.clear()
        given.update(added | counters | migrated)


def _migrated(
    given: Mapping[str, Any], keys: list[tuple[str, int]], sources: Mapping[str, Any]
) -> dict[str, Any]:
    """A key that the module has no place for stays, for load_state_dict to report."""
    used = {number for number, _ in sources.values()}
    old_keys = {number: key for key, number in reversed(keys) if key in given}
    taken = {key for key, number in keys if number in used}
    # safetensors' save_model keeps one key of a tied weight, and load_model wants just one.
    thinned = {number for key, number in keys if key not in given}
    moved, placed = {}, set()
    for key in sorted(sources, key=lambda key: (key not in given, key)):
        number, moves = sources[key]
        if (old := old_keys.get(number)) is None or (number, str(moves)) in placed:
            continue
        if number in thinned:
            placed.add((number, str(moves)))
        moved[key] = _moved(given[old], moves)
        counter = old.removesuffix("running_mean") + _COUNTER
        if key.endswith(".running_mean") and counter in given:
            moved[key.removesuffix("running_mean") + _COUNTER] = given[counter]
            taken.add(counter)
    return {key: value for key, value in given.items() if key not in taken} | moved


def _holds_attributes(module: nn.Module, key: str) -> bool:
    path, _, name = key.rpartition(".")
    return name == "_extra_state" and isinstance(module.get_submodule(path), Tabled)


def _moved(tensor: Tensor, moves: list[Any]) -> Tensor | None:
    try:
        return apply_moves(tensor, moves)
    except (RuntimeError, IndexError):  # It is some other tensor, under the same key.
        return None


def _fit(given: Mapping[str, Any], own: Mapping[str, Any]) -> int:
    shapes = ((getattr(given.get(k), "shape", None), getattr(own[k], "shape", ())) for k in own)
    return sum(found == wanted for found, wanted in shapes)


def regroup(module: fx.GraphModule, graph: fx.Graph, reserved: frozenset[str]) -> None:
    """Gives a module that was saved in format 1 its blocks. It has its members, and no graph."""
    scopes = dict(_scopes(module, ()))
    members = {(*path, name): each for path in scopes for name, each in _members(scopes[path])}
    for scope in scopes.values():
        vars(scope).pop("_watched", None)
    layout = Layout(graph)
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            path = tuple(node.target.split("."))
            # If an edit reaches into a layer, or a name has become reserved, the graph stays flat.
            if path[:-1] not in scopes or not reserved_in_blocks().isdisjoint(path):
                module.graph = graph
                return
            if path not in members:
                members[path] = Member(attrgetter(node.target)(module), path[-1])
            layout.members[node] = members[path]
            if node.op == "call_module":
                layout.stacks[node] = tuple(Frame(path[:depth]) for depth in range(1, len(path)))
        is_ours = node.meta.keys() & {ORIGIN, ELEMENT_TYPE} or is_host(node)
        layout.keeps_order |= node.op.startswith("call") and not is_ours
    for path, member in members.items():
        member.path = path
        layout.keeps_order |= getattr(member.item, "inplace", False)
    layout.unused = list(members.values())
    for name in _MEMBERS:
        vars(module)[name] = {}
    group(layout, module, reserved)
    for path, scope in scopes.items():
        if path and any(is_inside(each, path) for each in members):
            state = {name: value for name, value in vars(scope).items() if name not in _MEMBERS}
            vars(module.get_submodule(".".join(path))).update(state)


def _scopes(module: nn.Module, path: Path) -> Iterator[tuple[Path, nn.Module]]:
    yield path, module
    for name, child in module._modules.items():
        if type(child) is Container:
            yield from _scopes(child, (*path, name))


def _members(scope: nn.Module) -> Iterator[tuple[str, Member]]:
    for name, item in (scope._parameters | scope._buffers | scope._modules).items():
        if item is not None and type(item) is not Container:
            yield name, Member(item, name, is_state=name not in scope._non_persistent_buffers_set)
