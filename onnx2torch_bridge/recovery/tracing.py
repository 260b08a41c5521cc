"""Watches a model run, and tells its activations from what it computes from weights alone."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .expressions import Expression, Weight, operator_name
from .fingerprints import fingerprint
from .splitting import SPLITS
from .uses import CELLS, WHOLE, Kind, Use, uses_in

_NORMALIZATIONS = ("layer_norm", "rms_norm", "group_norm", "instance_norm", "batch_norm")
_HOST_READS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose", "nonzero")


@dataclass
class _Memory:
    """What is known of a storage, so that a write through one view shows in all."""

    is_activation: bool = False
    depends_on: int = 0
    made_by: Use | None = None


class Tracer(TorchDispatchMode):
    """Calls `meet` before a weight is applied. The model goes on with the weight's new value."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._expressions = WeakIdKeyDictionary(
            {w.tensor: Expression(w.tensor, w) for w in weights}
        )
        self._memory = WeakIdKeyDictionary()
        self._is_paused = False

    def operand(self, value: Any) -> Expression | None:
        """The expression for an argument, if it may be a weight."""
        raise NotImplementedError

    def meet(self, use: Use) -> None:
        raise NotImplementedError

    def takes_whole(self, use: Use) -> bool:
        """Whether a recurrent cell stays one use. If not, it is taken as its products."""
        return True

    def before_constant_layer(self, operands: Sequence[Expression]) -> None:
        """Called before a dense layer or a LayerNorm is applied to weights alone."""

    def computed(self, activation: Tensor) -> None:
        """Called with each new activation."""

    def read_on_host(self, tensors: Sequence[Tensor]) -> None:
        """Called when Python gets to see values, and so may branch on them."""

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((args, kwargs)):
            self._memory_of(tensor).is_activation = True
            self.computed(tensor)
        # Below autograd, operators such as `linear` and `lstm` arrive before they are decomposed.
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), self:
            return module(*args, **kwargs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For hooks, which run while the tracer is active."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def is_activation(self, tensor: Tensor) -> bool:
        return self._memory_of(tensor).is_activation

    def expression(self, tensor: Tensor) -> Expression | None:
        found: Expression | None = self._expressions.get(tensor)
        return None if self.is_activation(tensor) else found

    def depends_on(self, tensors: Sequence[Tensor]) -> int:
        """The bits of the weights that the tensors were computed from."""
        bits = [self._memory_of(tensor).depends_on for tensor in tensors]
        expressions = filter(None, map(self._expressions.get, tensors))
        return reduce(or_, [*bits, *(w.bit for each in expressions for w in each.weights)], 0)

    def offer(self, use: Use) -> None:
        if use.input is not None:
            use.fingerprint = fingerprint(use.input)
            use.previous = self._memory_of(use.input).made_by
        self.meet(use)
        use.input = None

    def _memory_of(self, tensor: Tensor) -> _Memory:
        key = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
        memory: _Memory = self._memory.setdefault(key, _Memory())
        return memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        if self._is_paused:
            return func(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            tensors = []  # They take only a shape and a type.
        elif name in ("expand_as", "type_as", "view_as", "reshape_as", "to"):
            tensors = tensors[:1]
        if name in _HOST_READS:
            self.read_on_host(tensors)
        x = next(filter(self.is_activation, tensors), None)
        if x is None:
            return self._call_on_weights(func, args, kwargs, tensors)
        uses = uses_in(name, args, x, self.operand)
        if uses:
            cells = [use for use in uses if use.kind is Kind.CELL]
            is_whole = name in WHOLE and (not cells or self.takes_whole(cells[0]))
            result = self._split(func, args, kwargs, is_whole)
            if result is not NotImplemented:
                return result
        for use in uses:
            self.offer(use)
        if name in _NORMALIZATIONS and not uses:
            uses = [Use(Kind.NORMALIZATION, [], None)]
        made_by = uses[0] if uses and name not in CELLS else None
        return self._call_on_activations(func, args, kwargs, tensors, made_by)

    def _split(self, func: Any, args: Any, kwargs: Any, is_whole: bool) -> Any:
        with self:
            if func in SPLITS:
                return SPLITS[func](*args, **kwargs)
            return NotImplemented if is_whole else func.decompose(*args, **kwargs)

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """With the values that the weights have now."""

        def current(tensor: Tensor) -> Tensor:
            expression = self.expression(tensor)
            return expression.value if expression else tensor

        fresh, keywords = tree_map_only(Tensor, current, (args, kwargs))
        if _changes_first(func) and fresh[0] is not args[0]:
            fresh = (args[0].copy_(fresh[0]), *fresh[1:])
        return func(*fresh, **keywords)

    def _call_on_weights(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        depends_on = self.depends_on(tensors)
        if not depends_on:
            return func(*args, **kwargs)
        arguments = tree_map_only(
            Tensor, lambda each: self.expression(each) or Expression(each), (args, kwargs)
        )
        if operator_name(func) in ("linear", "layer_norm"):
            self.before_constant_layer(
                [each for each in arguments[0] if isinstance(each, Expression)]
            )
        if _changes_first(func):
            if arguments[0][0].weight:
                return func(*args, **kwargs)
            arguments[0][0].keep_value()
            self._memory_of(args[0]).depends_on |= depends_on
        result = self._call(func, args, kwargs)
        given = [each.value for each in tree_leaves(arguments) if isinstance(each, Expression)]
        for index, each in enumerate(tree_leaves(result)):
            if not isinstance(each, Tensor):
                continue
            if _changes_first(func) or not any(each is operand for operand in given):
                self._expressions[each] = Expression.of_call(each, func, arguments, index)
            elif not self.expression(each):  # An operand came back, with a value that is new.
                self._expressions[each] = arguments[0][0]
            if untraced := reduce(or_, (self._memory_of(t).depends_on for t in tensors)):
                self._memory_of(each).depends_on |= untraced
        return result

    def _call_on_activations(
        self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor], made_by: Use | None
    ) -> Any:
        result = self._call(func, args, kwargs)
        depends_on, sources = self.depends_on(tensors), [self._memory_of(t) for t in tensors]
        for each in tensors_in(result):
            memory = self._memory_of(each)
            shared = [t for t, source in zip(tensors, sources, strict=True) if source is memory]
            if shared and not func._schema.is_mutable:
                if memory.is_activation and each.numel() != shared[0].numel():
                    self.computed(each)
                continue
            is_copy = operator_name(func) in ("contiguous", "reshape", "flatten", "clone", "to")
            memory.made_by = sources[0].made_by if is_copy else made_by
            memory.is_activation = True
            memory.depends_on |= depends_on
            self.computed(each)
        return result


def _changes_first(func: Any) -> bool:
    first = func._schema.arguments[0] if func._schema.arguments else None
    is_written = first and first.alias_info and first.alias_info.is_write
    return bool(is_written and isinstance(first.type, torch.TensorType))  # type: ignore[union-attr]


def tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
