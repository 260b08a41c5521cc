"""Checks token ids and the like while they are on the host, where that costs a GPU no wait."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, fx

from ..module.converted import ConvertedModule
from ..module.inlining import flat_graph
from ..module.origin import INPUT, ORIGIN
from ..ops import dtypes
from ..ops.nn.microsoft_normalization import EmbedLayerNormalization
from ..ops.tensor.casting import Cast
from ..ops.tensor.index_checks import check_indices
from ..ops.tensor.indexing import Gather, WrapNegative
from .errors import InvalidArgument

_TABLES = {0: 2, 1: 4, 8: 3}
"""For each of EmbedLayerNormalization's inputs of indices, the input that is its table."""


class Lookup(NamedTuple):
    """A node that takes every element of an input as an index into a table of a fixed size."""

    node: object
    size: int
    from_the_end: bool

    def check(self, indices: Tensor) -> None:
        try:
            check_indices(indices.long(), self.size, from_the_end=self.from_the_end)
        except IndexError as error:
            raise InvalidArgument.saying(f"Running {self.node} failed: {error}") from error


def lookups_by_input(module: ConvertedModule) -> dict[str, list[Lookup]]:
    inputs = flat_graph(module).find_nodes(op="placeholder")
    return {node.meta[INPUT][0]: list(_lookups(module, node)) for node in inputs}


def _lookups(module: ConvertedModule, value: fx.Node) -> Iterator[Lookup]:
    for user in value.users:
        if user.op != "call_module" or value not in user.args:
            continue
        called, place = module.get_submodule(str(user.target)), user.args.index(value)
        widens = type(called) is Cast and called.to_ == dtypes.INT64
        if widens or (place == 0 and getattr(called, "keeps_elements", False)):
            yield from _lookups(module, user)
        elif size := _table_size(module, called, user.args, place):
            yield Lookup(user.meta[ORIGIN], size, type(called) is not EmbedLayerNormalization)


def _table_size(module: ConvertedModule, called: Any, args: Any, place: int) -> int | None:
    if type(called) is WrapNegative:
        return called.size
    if type(called) is Gather and place == 1:
        table, axis = args[0], called.axis
    elif type(called) is EmbedLayerNormalization and place in _TABLES:
        table, axis = args[_TABLES[place]], 0
    else:
        return None
    if not isinstance(table, fx.Node) or table.op != "get_attr":
        return None
    shape: tuple[int, ...] = attrgetter(str(table.target))(module).shape
    return shape[axis] if -len(shape) <= axis < len(shape) else None
