"""Weights, and the values that a model computes from weights alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with what has been written to it."""

    names: list[str]
    """More than one if it is tied."""
    tensor: Tensor
    bit: int
    """Stands for it in the sets of weights that values depend on, which are ints."""
    known: Tensor = field(default_factory=lambda: torch.tensor(False))
    """Which elements have been written. Broadcasts to the tensor."""
    version: int = 0
    sources: list[str] = field(default_factory=list)
    derivation: str | None = None
    """How it was made, if it is no plain copy of the file's numbers."""

    @property
    def is_complete(self) -> bool:
        return bool(self.known.all())

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    def write(self, values: Tensor, source: str, derivation: str | None = None) -> None:
        """NaN stands for a value that is not known. What was written first stays."""
        data = self.tensor.data
        new = ~values.isnan() & ~self.known
        if not new.any():
            return
        data.copy_(values if new.all() else torch.where(new, values.to(data.dtype), data))
        known = new | self.known
        self.known = torch.tensor(True) if known.all() else known
        self.version += 1
        self.derivation = self.derivation or derivation
        if source and source not in self.sources:
            self.sources.append(source)


def weights_of(tensors: Mapping[str, Any]) -> list[Weight]:
    found: dict[int, Weight] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor):
            found.setdefault(id(tensor), Weight([], tensor, 1 << len(found))).names.append(name)
    return list(found.values())


class Expression:
    """A weight, a constant, or one result of a call on such values. It follows their changes."""

    def __init__(self, value: Tensor, weight: Weight | None = None) -> None:
        self._value, self.weight = value, weight
        self.function: Any = None
        self.arguments: tuple[Any, Any] = ((), {})
        self.index = 0
        self.operands: list[Expression] = []
        self.weights: tuple[Weight, ...] = (weight,) if weight else ()
        self._version = 0

    @classmethod
    def of_call(cls, value: Tensor, function: Any, arguments: Any, index: int = 0) -> "Expression":
        """`arguments` holds the positional and the keyword ones, with expressions for tensors."""
        call = cls(value)
        call.function, call.arguments, call.index = function, arguments, index
        leaves = tree_leaves(arguments)
        call.operands = list({each: None for each in leaves if isinstance(each, Expression)})
        call.weights = tuple({weight: None for each in call.operands for weight in each.weights})
        call._version = sum(weight.version for weight in call.weights)
        return call

    def then(self, function: Any, *arguments: Any) -> "Expression":
        return self.of_call(function(self.value, *arguments), function, ((self, *arguments), {}))

    @property
    def value(self) -> Tensor:
        version = sum(weight.version for weight in self.weights)
        if self.function is not None and version != self._version:
            self._value, self._version = self.call({}), version
        return self._value

    @property
    def name(self) -> str:
        """That of the aten operator."""
        return operator_name(self.function) if self.function else ""

    @property
    def is_open(self) -> bool:
        """Whether it rests on weights that are still to be filled, and could tell their values."""
        if self.weight:
            return not self.weight.is_complete
        floats = (weight for weight in self.weights if is_float(weight.tensor))
        return is_float(self._value) and not all(weight.is_complete for weight in floats)

    def call(self, given: Mapping["Expression", Tensor]) -> Tensor:
        """Its value if some operands had the `given` values."""
        values = {each: each.value for each in self.operands} | dict(given)
        args, kwargs = tree_map_only(Expression, values.__getitem__, self.arguments)
        if self.function._schema.is_mutable:
            args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        result: Tensor = tree_leaves(self.function(*args, **kwargs))[self.index]
        return result

    def keep_value(self) -> None:
        """Call it before its tensor is changed in place."""
        self._value = self._value.clone()

    def parts(self) -> Iterator["Expression"]:
        """Itself and all that it is made from, the nearest first."""
        queue, seen = [self], {self}
        for each in queue:
            yield each
            queue += [operand for operand in each.operands if operand not in seen]
            seen.update(each.operands)


def operator_name(function: Any) -> str:
    """Without the underscore of an operator that works in place."""
    return str(function.overloadpacket.__name__).removesuffix("_")


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def squeezed(shape: torch.Size) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
