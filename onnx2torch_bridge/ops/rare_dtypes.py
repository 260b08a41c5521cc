"""Lets torch move and order the element types that it has few kernels for, or none."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .math.unsigned import to_ordered

ORDINARY = frozenset(
    {torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool, torch.uint8}
    | {torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64, torch.complex128}
)
"""The dtypes that every indexing kernel takes. Not strings, float8 or wide unsigned integers."""

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def by_proxy(function: Callable[..., Any], *arguments: Any, moved: Container[int] = (0,)) -> Any:
    """Calls a function that only moves elements, with integers standing in for them.

    `moved` gives the positions of the arguments that hold the elements. Numbers go by their bits,
    and strings by their place in a list, where 0 is the empty string.
    """
    sample = next(value for index, value in enumerate(arguments) if index in moved)
    if isinstance(sample, Tensor):
        bits = _SIGNED[sample.itemsize]
        proxies = [value.view(bits) if i in moved else value for i, value in enumerate(arguments)]
        return _each(lambda result: result.view(sample.dtype), function(*proxies))
    pools, count, proxies = [np.array([""], dtype=object)], 1, []
    for index, value in enumerate(arguments):
        if index in moved:
            proxies.append(torch.arange(count, count + value.size).reshape(value.shape))
            pools.append(value.ravel())
            count += value.size
        else:
            proxies.append(value.cpu() if isinstance(value, Tensor) else value)
    texts = np.concatenate(pools)
    return _each(
        lambda places: texts[places.reshape(-1).numpy()].reshape(places.shape), function(*proxies)
    )


def _each(restore: Callable[[Tensor], Any], results: Any) -> Any:
    if isinstance(results, Tensor):
        return restore(results)
    return type(results)(map(restore, results))


def sort_keys(data: Any) -> Tensor:
    """An ordinary tensor whose elements compare as those of `data` do."""
    if isinstance(data, np.ndarray):
        return torch.from_numpy(np.unique(data.ravel(), return_inverse=True)[1]).reshape(data.shape)
    return to_ordered(data)
