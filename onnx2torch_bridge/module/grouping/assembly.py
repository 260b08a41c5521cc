"""Makes the tree of modules from what was placed at each path."""

import re
from typing import Any

from torch import Tensor, nn

from ...ir_tools.naming import Path, identifier
from ..blocks import CHAIN_META, Container, make_block, make_sequential
from ..steps import Reference, Step
from .layout import Member
from .nesting import Plan

_MOST_GAPS = 16
_Tree = dict[str, Any]


def assemble(root: nn.Module, placed: dict[Path, Member | Plan], classes: dict[Path, str]) -> None:
    tree: _Tree = {}
    for path, thing in placed.items():
        folder = tree
        for name in path[:-1]:
            folder = folder.setdefault(name, {})
        folder.setdefault(path[-1], thing if isinstance(thing, Member) else {})

    def made(path: Path, children: _Tree) -> nn.Module:
        plan = placed.get(path)
        if not isinstance(plan, Plan):
            return filled(nn.ModuleList() if _is_list(children) else Container(), path, children)
        name = (
            identifier(classes[plan.original].rpartition(".")[2])
            if classes.get(plan.original)
            else ""
        )
        if not _is_chain(plan.steps, children, name):
            is_indexed = any(map(str.isdigit, children))
            block = make_block(name or _class_name(path), plan.steps, is_indexed=is_indexed)
            return filled(block, path, children)
        chain = filled(make_sequential(name or "Sequential"), path, children)
        for step in plan.steps[1:-1]:
            if step.meta:
                setattr(chain.get_submodule(step.target), CHAIN_META, step.meta)
        return chain

    def filled(owner: nn.Module, path: Path, children: _Tree) -> nn.Module:
        is_numbered = isinstance(owner, nn.Sequential | nn.ModuleList) and _is_list(children)
        # Identity stands where an exporter folded a layer away, so that indices keep their meaning.
        names = map(str, range(max(map(int, children)) + 1)) if is_numbered else children
        for name in names:
            child = children.get(name)
            if isinstance(child, Member):
                _attach(owner, name, child)
            else:
                owner.add_module(
                    name, nn.Identity() if child is None else made((*path, name), child)
                )
        return owner

    filled(root, (), tree)


def _attach(owner: nn.Module, name: str, member: Member) -> None:
    if isinstance(member.item, Tensor) and not isinstance(member.item, nn.Parameter):
        owner.register_buffer(name, member.item, persistent=member.is_state)
    else:
        setattr(owner, name, member.item)


def _is_list(children: _Tree) -> bool:
    if not children or not all(map(str.isdigit, children)):
        return False
    are_modules = all(
        isinstance(getattr(c, "item", c), nn.Module | dict) for c in children.values()
    )
    return are_modules and max(map(int, children)) < len(children) + _MOST_GAPS


def _is_chain(steps: list[Step], children: _Tree, class_name: str) -> bool:
    """Whether it calls each child once, in order, on the result of the one before."""
    calls = steps[1:-1]
    if steps[0].op != "placeholder" or any(step.op != "call_module" for step in calls):
        return False
    if any(step.args != (Reference(index),) for index, step in enumerate(steps[1:])):
        return False
    names = [step.target for step in calls]
    if _is_list(children):
        return names == sorted(children, key=int)
    is_plain = names == list(children) and not any(
        n.isdigit() or hasattr(nn.Sequential, n) for n in names
    )
    return is_plain and (class_name == "Sequential" or (not class_name and len(names) > 1))


def _class_name(path: Path) -> str:
    """`layers.3` and `layer_3` are each a Layer."""
    word = next((name for name in reversed(path) if not name.isdigit()), "block")
    word = re.sub(r"[\d_]+$", "", word.removesuffix("s") if path[-1].isdigit() else word)
    name = "".join(part[:1].upper() + part[1:] for part in word.split("_"))
    return identifier(name) if len(name) > 1 else "Block"
