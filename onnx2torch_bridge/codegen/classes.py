"""Writes a class for the model, its blocks and its subgraphs. Blocks that are alike share one."""

import re
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

from torch import fx, nn

from ..ir_tools.naming import Path
from ..module.blocks import Indexed
from ..module.converted import ConvertedModule
from . import interface, support
from .expressions import is_indexed
from .forward import Forward
from .members import Members
from .statements import path_of
from .survey import Survey
from .templates import Template, outline
from .text import Brackets, Code, Line, call, statement
from .values import GLOBALS, Values
from .variables import unnumbered

_MOST_PARAMETERS = 8
_LONGEST_OF_PARTS = 12
"""A short chain is named after its layers, as in ConvBnAct."""
_NAMELESS = ("Block", "Sequential", "Subgraph", "GraphModule", "ConvertedModule")


class _Draft(NamedTuple):
    """The class of one module, with its sizes blank."""

    path: Path
    bases: str
    init: list[Line]
    forward: list[Line]


class Classes:
    def __init__(self, values: Values, survey: Survey) -> None:
        self._values, self._survey = values, survey
        self.texts: list[list[str]] = []
        """The lines of each class, after those of the classes that it uses."""
        self._taken = {*GLOBALS, "None", "True", "False", "Exception"}
        self._calls: dict[Path, Code] = {}
        height = survey.heights.__getitem__
        for _, paths in groupby(sorted(survey.graphs, key=height), key=height):
            alike: dict[object, list[_Draft]] = defaultdict(list)
            for draft in map(self._draft, paths):
                key = self._recorded_name(draft.path), draft.bases
                alike[key, outline([*draft.init, *draft.forward])].append(draft)
            for drafts in alike.values():
                self._write(drafts)

    def _draft(self, path: Path) -> _Draft:
        values, module, graph = self._values, self._survey.module(path), self._survey.graphs[path]
        # A converted model that the user put inside this one keeps its own names and checks.
        is_model = not path or isinstance(module, ConvertedModule)
        keeps_names = is_model or path in self._survey.called_by_keyword
        inputs = list(graph.find_nodes(op="placeholder"))
        naming = interface.input_names if keeps_names else interface.block_names
        names = dict(zip(inputs, naming(inputs), strict=True))
        checks = list(interface.checks(values, names)) if is_model else []
        header = Brackets("def forward(", ("self", *interface.parameters(values, names)), "):")
        forward = [Line(0, ""), Line(1, header), *interface.docstring(module, graph), *checks]
        results = interface.result_names(module, graph)
        forward += Forward(values, module, graph, names, results).lines()
        members = Members(values, self._survey, path, self._calls.__getitem__)
        init = [Line(2, code) for code in members.statements()]
        bases: list[type[nn.Module]] = [support.CarefulModule] if is_model else []
        bases += [Indexed] * any(is_indexed(module, name) for name in module._modules)
        return _Draft(path, ", ".join(map(values.reference, bases or [nn.Module])), init, forward)

    def _write(self, drafts: list[_Draft]) -> None:
        path, bases, init, forward = drafts[0]
        module = self._survey.module(path)
        blocks = [(*draft.init, *draft.forward) for draft in drafts]
        template = Template(blocks, lambda name: hasattr(module, name))
        parameters = list(template.parameters())
        if len(parameters) > _MOST_PARAMETERS:
            for block in dict.fromkeys(blocks):
                self._write([d for d, own in zip(drafts, blocks, strict=True) if own == block])
            return
        name = self._class_name([draft.path for draft in drafts])
        for index, draft in enumerate(drafts):
            self._calls[draft.path] = call(name, *template.arguments(index))
        lines = [Line(0, f"class {name}({bases}):")]
        body = template.fill(init, forward)
        if body[0].code:
            lines.append(Line(1, Brackets("def __init__(", ("self", *parameters), ") -> None:")))
            lines += [Line(2, "super().__init__()"), *body]
        else:
            lines += body[1:]
        self.texts.append([text for depth, code in lines for text in statement(code, depth)])

    def _recorded_name(self, path: Path) -> str:
        """The name of the original's class; empty where conversion made one up from the path."""
        module = self._survey.module(path)
        name = _camel_case(type(module).__name__)
        is_from_path = name.lower() in "".join(path).replace("_", "").lower()
        return "" if is_from_path or name in _NAMELESS else name

    def _own_name(self, path: Path) -> str:
        module = self._survey.module(path)
        own = _camel_case(type(module).__name__)
        parts = "".join(dict.fromkeys(_camel_case(n.rstrip("0123456789")) for n in module._modules))
        if own == "Sequential" and 2 < len(parts) <= _LONGEST_OF_PARTS:
            return parts
        if isinstance(module, fx.GraphModule) or own == "Sequential":
            return "Block" if path[-1].isdigit() else _camel_case(path[-1])
        if own == "Model":
            return "Block" if path[-1].isdigit() else "InnerModel"
        return own

    def _class_name(self, paths: list[Path]) -> str:
        if not paths[0]:
            return "Model"
        own, *others = dict.fromkeys(map(self._own_name, paths))
        if others:  # `q_proj` and `up_proj` are each a Proj.
            endings = {re.findall("[A-Z][^A-Z]*", name)[-1] for name in (own, *others)}
            own = endings.pop() if len(endings) == 1 else self._name_by_content(paths[0])
        outer = ["", "", *(_camel_case(part) for part in paths[0] if not part.isdigit())][-2]
        outer = "" if outer in ("If", "ThenBranch", "ElseBranch", "Model") else outer
        wishes = [outer + own] if own == "Self" and outer else [own, outer + own]
        name = next((wish for wish in wishes if wish not in self._taken), own)
        stem, number = name, 1
        while name in self._taken:
            number += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{number}"
        self._taken.add(name)
        return name

    def _name_by_content(self, path: Path) -> str:
        calls = [node for node in self._survey.graphs[path].nodes if node.op == "call_module"]
        first = self._survey.module((*path, *path_of(calls[0]))) if calls else None
        return f"{_camel_case(type(first).__name__)}Block" if calls else "Block"


def _camel_case(text: str) -> str:
    words = unnumbered(text).split("_")
    name = "".join(word[:1].upper() + word[1:] for word in words)[:40]
    return name if len(name) > 1 and name[0].isalpha() else f"Block{name}"
