"""Finds the class for an operator, and reads its calling convention from its signature."""

import inspect
import pkgutil
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from .base import BUILT_IN, Op, Slot

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

CUSTOM: dict[tuple[str, str], type[nn.Module]] = {}


def register_op(op_type: str, *, domain: str = "") -> Callable[[ModuleClass], ModuleClass]:
    """Makes a class the translation of an operator in later conversions, new or built in.

    The class gets the node's attributes as keywords, and `forward` gets its inputs in order.
    """
    if not isinstance(op_type, str):
        raise TypeError("register_op takes the operator's name: @register_op('MyOp')")

    def register(cls: ModuleClass) -> ModuleClass:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"register_op decorates a subclass of nn.Module, not {cls!r}")
        CUSTOM["" if domain == "ai.onnx" else domain, op_type] = cls
        return cls

    return register


def import_families(file: str, package: str | None) -> None:
    """Imports every module beside and below `file`, so that each registers what it holds."""
    for family in pkgutil.walk_packages([str(Path(file).parent)], f"{package}."):
        import_module(family.name)


@cache
def built_in() -> dict[tuple[str, str], type[Op]]:
    import_families(__file__, __package__)
    return BUILT_IN


def find(domain: str, op_type: str) -> type[nn.Module] | None:
    return CUSTOM.get((domain, op_type)) or built_in().get((domain, op_type))


def traits(domain: str, op_type: str) -> type[Op]:
    """The class to ask for an operator's traits. Nothing is assumed of a user's own."""
    return Op if (domain, op_type) in CUSTOM else built_in().get((domain, op_type), Op)


@dataclass(frozen=True)
class Convention:
    """What a class takes: `keywords` to build it, and one slot per input to call it."""

    keywords: frozenset[str]
    takes_any_keyword: bool
    input_names: tuple[str, ...]
    slots: tuple[Slot, ...]
    required_inputs: int
    variadic: bool

    def slot(self, index: int) -> Slot:
        return self.slots[min(index, len(self.slots) - 1)] if self.slots else Slot.TENSOR

    def keyword(self, attribute: str) -> str:
        return attribute + "_" if attribute + "_" in self.keywords else attribute


@cache
def convention(cls: Any) -> Convention:
    kind = inspect.Parameter
    keywords = _parameters(cls.__init__) if cls.__init__ is not nn.Module.__init__ else []
    inputs = [p for p in _parameters(cls.forward) if p.kind <= kind.VAR_POSITIONAL]
    return Convention(
        keywords=frozenset(
            p.name for p in keywords if p.kind in (kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY)
        ),
        takes_any_keyword=any(p.kind == kind.VAR_KEYWORD for p in keywords),
        input_names=tuple(p.name for p in inputs),
        slots=tuple(_slot(p.annotation) for p in inputs),
        required_inputs=sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in inputs),
        variadic=any(p.kind == kind.VAR_POSITIONAL for p in inputs),
    )


def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(method, eval_str=True)
    except NameError:  # Annotations may use names that exist only for a type checker.
        signature = inspect.signature(method)
    return list(signature.parameters.values())[1:]


def _slot(annotation: object) -> Slot:
    if isinstance(annotation, Slot):
        return annotation
    found = (_slot(part) for part in typing.get_args(annotation))
    return next((slot for slot in found if slot is not Slot.TENSOR), Slot.TENSOR)
