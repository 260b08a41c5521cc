"""Branches and loops as torch's own operators, for torch.export and `fullgraph=True`.

Everywhere else Python's are used. They are faster in eager mode, and under plain torch.compile they
cost a graph break where torch's operators would raise an error for what they cannot express.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals

Values = Sequence[Any]

_SCAN_LOSES_GRADIENTS = torch.__version__ < "2.14"
"""Its backward pass skips a state or source that does not require a gradient at the start."""


def is_traced() -> bool:
    """torch.compiler.is_compiling is also true in a thread that runs while another compiles."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_exporting() and torch_internals.is_this_thread_tracing()
    )


def needs_one_graph() -> bool:
    return is_traced() and (
        torch.compiler.is_exporting() or torch_internals.is_compiling_full_graph()
    )


def is_symbolic(size: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def depends_on_data(condition: bool) -> bool:
    """Otherwise it follows from the inputs' sizes, and the graph is now tied to its value."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true

    return guard_or_true(condition) and not guard_or_false(condition)


def are_tensors(values: Values) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def have_same_shapes(before: Values, after: Values) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return are_tensors(after) and all(
        a.ndim == b.ndim
        and all(statically_known_true(a.shape[i] == b.shape[i]) for i in range(a.ndim))
        for a, b in zip(before, after, strict=True)
    )


def copies(values: Values) -> tuple[Any, ...]:
    """torch's operators refuse tensors that share memory, or whose strides change."""
    return tuple(_copy(value) for value in values)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone(memory_format=torch.contiguous_format)
    return (
        type(value)([_copy(item) for item in value]) if isinstance(value, list | tuple) else value
    )


def branch(
    condition: bool, if_true: Callable[..., Values], if_false: Callable[..., Values], outer: Values
) -> Values:
    outer = copies(outer)
    results: Values = torch.cond(
        _flag(condition), lambda: copies(if_true(*outer)), lambda: copies(if_false(*outer))
    )
    return results


def scan(
    step: Callable[[Values, Values], tuple[Values, Values]], state: Values, sources: Values
) -> tuple[Values, Values]:
    """Steps along the sources' first axis. Gives the last state, and the steps' results stacked."""
    count = len(state)

    def combine(carried: Values, elements: Values) -> Any:
        following, results = step(carried[:count], elements)
        return copies(following or carried), copies(results)

    if _SCAN_LOSES_GRADIENTS and torch.is_grad_enabled():
        following, results = step(state, [source[0] for source in sources])
        state, sources = (_tied_to((*following, *results), each) for each in (state, sources))
    # torch's scan must have something to carry.
    start = copies(state or [torch.zeros(())])
    last, stacked = torch_internals.scan(combine, start, copies(sources))
    return last[:count], stacked


def _tied_to(others: Values, values: Values) -> Values:
    """The same values. The floats among them require a gradient if any of `others` does."""
    zeros = [other.flatten()[:0].sum() for other in others if other.requires_grad]
    return [x - zeros[0].to(x.dtype) if zeros and x.is_floating_point() else x for x in values]


def loop(
    body: Callable[[int, Values], Values],
    start: int,
    limit: int | None,
    going: bool,
    state: Values,
    tables: Values,
) -> tuple[Values, Values]:
    """The body gives a condition, the next state, and a row for each table, which has `limit` rows.

    Gives the last state, and the tables as far as they were filled.
    """
    count = len(state)
    end = None if limit is None else torch.full((), limit)

    def goes_on(counter: Tensor, going: Tensor, *_: Tensor) -> Tensor:
        return going.clone() if end is None else going & (counter < end)

    def step(counter: Tensor, _: Tensor, *values: Tensor) -> Values:
        index: Any = counter.item()
        torch_internals.assume(index >= 0)
        going, *results = body(index, values[:count])
        filled = [
            table.index_copy(0, table.new_full((1,), index, dtype=torch.int64), row.unsqueeze(0))
            for table, row in zip(values[count:], results[count:], strict=True)
        ]
        return counter + 1, _flag(going), *copies(results[:count]), *filled

    counter, _, *values = torch.while_loop(
        goes_on, step, (torch.full((), start), _flag(going), *copies(state), *tables)
    )
    return values[:count], [table.narrow(0, 0, counter.item()) for table in values[count:]]


def _flag(condition: bool) -> Tensor:
    return torch.full((), condition, dtype=torch.bool)
