"""Functions that a recording keeps as one call."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary


def indivisible(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function whose first argument is a tensor, and whose result's shape follows from it.

    It runs whole on every call. So it may read values, and none of its work is done ahead.
    """

    @wraps(function)
    def whole(x: Tensor, *args: Any) -> Any:
        if has_torch_function_unary(x):
            return handle_torch_function(whole, (x,), x, *args)
        return function(x, *args)

    return whole
