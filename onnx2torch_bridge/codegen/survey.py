"""Decides how each module is written: as its own class, a container or a constructor's call."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from torch import fx, nn
from torch.fx.graph import CodeGen

from ..errors import ExportError, brief
from ..ir_tools.naming import Path
from ..ir_tools.wrappers import attribute_value
from ..module.blocks import CHAIN_META, Block, Container, is_transparent
from ..module.origin import ORIGIN
from ..module.steps import graph_of, steps_of
from . import constructors
from .plain_calls import PlainCalls
from .statements import is_numbered, path_of
from .user_blocks import traced
from .values import check_importable
from .vendoring import is_ours

_CONTAINERS = (Container, nn.Module, nn.ModuleList, nn.ModuleDict)


class Survey:
    def __init__(self, model: fx.GraphModule) -> None:
        self.model = model
        self.graphs: dict[Path, fx.Graph] = {}
        """The `forward` of each module that gets a class."""
        self.heights: dict[Path, int] = {}
        """How many classes deep each of those is."""
        self.recipes: dict[Path, constructors.Recipe] = {}
        self.constants: dict[Path, dict[str, Any]] = {}
        """What graphs read from each module, other than its parameters, buffers and layers."""
        self.called_by_keyword: set[Path] = set()
        self._attributes: dict[Path, dict[str, Any]] = {}
        """The ONNX attributes of users' operators."""
        self._inlined: set[Path] = set()
        self._used: set[Path] = set()
        for name, module in model.named_modules():
            constructors.check_no_hooks(module, tuple(name.split(".")) if name else ())
        norms = nn.modules.batchnorm._BatchNorm
        self._has_batch_norm = any(isinstance(each, norms) for each in model.modules())
        self._visit(model, ())

    def module(self, path: Path) -> nn.Module:
        return self.model.get_submodule(".".join(path))

    def is_gone(self, path: Path) -> bool:
        """Whether plain code has taken the place of this operator or constant."""
        return path in self._inlined and path not in self._used

    def children(self, module: nn.Module, path: Path) -> dict[str, nn.Module | None]:
        return {n: child for n, child in module._modules.items() if not self.is_gone((*path, n))}

    def _visit(self, module: nn.Module, path: Path) -> int:
        children: dict[str, Any] = module._modules
        self._note_attributes(getattr(module, CHAIN_META, {}), path)
        graph = _graph(module, path)
        if graph is None and type(module) not in _CONTAINERS and not is_transparent(module):
            try:
                check_importable(type(module))
                recipe = constructors.recipe(module, path, self._attributes.get(path, {}))
                self.recipes[path], children = recipe, recipe.keywords
            except ExportError as error:
                graph = _users_graph(module, error)
        if graph is not None:
            self._take(module, path, graph)
        inner = [(name, child) for name, child in children.items() if isinstance(child, nn.Module)]
        height = max((self._visit(child, (*path, name)) for name, child in inner), default=0)
        if graph is not None:
            self.heights[path] = height = height + 1
        return height

    def _take(self, module: nn.Module, path: Path, graph: fx.Graph) -> None:
        self.graphs[path] = graph
        plain = PlainCalls(module, graph, has_batch_norm=self._has_batch_norm)
        for node in [each for each in graph.nodes if each.op == "call_module"]:
            target = (*path, *path_of(node))
            sources = [each for each in node.all_input_nodes if each.op == "get_attr"]
            # A numbered layer holds its place in a list.
            if not target[-1].isdigit() and plain.replace(node):
                self._inlined.add(target)
                for source in (each for each in sources if not each.users):
                    self._inlined.add((*path, *path_of(source)))
                    graph.erase_node(source)
            else:
                self._note_call(node, target)
        for node in graph.find_nodes(op="get_attr"):
            target = (*path, *path_of(node))
            self._used.add(target)
            if (name := target[-1]) in (members := vars(self.module(target[:-1]))):
                self.constants.setdefault(target[:-1], {})[name] = members[name]

    def _note_call(self, node: fx.Node, path: Path) -> None:
        self._used.add(path)
        if node.kwargs:
            self.called_by_keyword.add(path)
        self._note_attributes(node.meta, path)

    def _note_attributes(self, meta: dict[str, Any], path: Path) -> None:
        origin = meta.get(ORIGIN)
        if origin and type(self.module(path)).__qualname__ == origin.custom_class:
            self._attributes[path] = dict(_decoded(origin.custom_attributes or ()))


def _graph(module: nn.Module, path: Path) -> fx.Graph | None:
    """A copy, to edit."""
    if isinstance(module, fx.GraphModule):
        inputs = module.graph.find_nodes(op="placeholder")
        is_variadic = any(str(node.target).startswith("*") for node in inputs)
        if is_variadic or type(module.graph._codegen) is not CodeGen:
            name = constructors.describe(module, path)
            raise ExportError(f"Cannot write {name}: it packs or unpacks its arguments.")
        return graph_of(steps_of(module.graph))
    if not is_transparent(module) or is_numbered(module):
        return None
    if isinstance(module, Block):
        return module.graph
    graph = fx.Graph()
    value = graph.placeholder("x")
    for name, child in module._modules.items():
        value = graph.call_module(name, (value,))
        value.meta.update(getattr(child, CHAIN_META, {}))
    graph.output(value)
    return graph


def _users_graph(module: nn.Module, refusal: ExportError) -> fx.Graph:
    home = type(module).__module__
    if is_ours(home) or home.partition(".")[0] == "torch":
        raise refusal
    try:
        return traced(module)
    except Exception as error:  # The user's code may raise anything.
        message = f"{refusal} Nor can torch.fx trace its forward: {brief(error)}"
        raise ExportError(message) from error


def _decoded(attributes: tuple[bytes, ...]) -> Iterator[tuple[str, Any]]:
    for data in attributes:
        attribute = ir.serde.deserialize_attribute(onnx.AttributeProto.FromString(data))
        yield attribute.name, attribute_value(attribute)
