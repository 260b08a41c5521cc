"""A run of steps whose calls depend on shapes alone, with a shortcut for each shape that recurs."""

import copy
import time
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from ...errors import RUN_FAILURES
from ..backends import cuda_graphs as cuda
from ..backends import private
from ..backends.inductor import compile_steps
from ..options import Options
from .cache import BoundedCache
from .listing import Listing, mapped
from .recording import Compiling, current, record

SHAPES = 16
"""How many shapes a segment keeps a shortcut for."""
COMPILED_SHAPES = 4
"""How many of those, the first to recur, it compiles if asked to."""
_TIMED_ROUNDS = 5
_CALLS_TO_EARN_A_PLACE = 8
"""Unless two of them come in a row."""
_CALLS_TO_TAKE_A_PLACE = 64
"""Recording costs several calls' time, so a crowd of shapes must not keep evicting each other."""


class Segment:
    def __init__(self, listing: Listing, options: Options) -> None:
        self.listing = listing
        self.options = options
        self.shortcuts: BoundedCache[Callable[..., Any]] = BoundedCache(SHAPES)
        self._calls: BoundedCache[int] = BoundedCache(16 * SHAPES)
        self._last_key: Hashable = None
        self._general = listing.function()
        self._untracked = private.below_autograd()

    def __reduce__(self) -> Any:
        return type(self), (self.listing, self.options)

    def __call__(self, *args: Any) -> Any:
        key = None if current.recorder else _key(args)
        if key is None:
            return self._general(*args)
        shortcut = self.shortcuts.get(key)
        if shortcut is None:
            return self._without_shortcut(key, args)
        try:
            with self._untracked():
                return shortcut(*args)
        except RUN_FAILURES:
            self._general(*args)  # It fails too, and knows which ONNX node it was in.
            raise

    def _without_shortcut(self, key: Hashable, args: tuple[Any, ...]) -> Any:
        calls = self._calls.put(key, (self._calls.get(key) or 0) + 1)
        has_room = len(self.shortcuts) < SHAPES
        is_repeated, self._last_key = key == self._last_key, key
        has_earned_it = has_room and (is_repeated or calls >= _CALLS_TO_EARN_A_PLACE)
        if not has_earned_it and calls < _CALLS_TO_TAKE_A_PLACE:
            with self._untracked():
                return self._general(*args)
        self._calls.put(key, 0)
        compiling = self._compiling()
        results, listing = record(self._general, args, compiling)
        shortcut = self._general
        if listing is not None:
            if compiling is Compiling.WHOLE:
                compile_steps(listing)
            shortcut = _direct(listing)
            if compiling is not Compiling.NOTHING:
                shortcut = self._if_quicker(shortcut, args)
            if cuda.suits(args):
                shortcut = cuda.CudaGraph(shortcut, args)
        self.shortcuts.put(key, shortcut)
        return results

    def _if_quicker(self, compiled: Callable[..., Any], args: Any) -> Callable[..., Any]:
        """Else the recording that there would be without a compiler. A GPU is not timed."""
        compiled(*_copied(args))  # This call pays for the compiling, and no later one.
        is_on_cpu = all(arg.is_cpu for arg in args if isinstance(arg, Tensor))
        listing = record(self._general, _copied(args))[1] if is_on_cpu else None
        if listing is None:
            return compiled
        plain = _direct(listing)
        rounds = [(_seconds(compiled, args), _seconds(plain, args)) for _ in range(_TIMED_ROUNDS)]
        with_compiler, without = map(min, zip(*rounds, strict=True))
        return compiled if with_compiler < without else plain

    def _compiling(self) -> Compiling:
        if not self.options.compile or len(self.shortcuts) >= COMPILED_SHAPES:
            return Compiling.NOTHING
        if private.compiler() is None:
            return Compiling.NOTHING
        steps = self.listing.steps
        is_blocked = any(getattr(step.function, "blocks_compilation", False) for step in steps)
        return Compiling.KERNELS if is_blocked else Compiling.WHOLE


def _seconds(function: Callable[..., Any], args: Any) -> float:
    given, start = _copied(args), time.perf_counter()
    function(*given)
    return time.perf_counter() - start


def _copied(args: Any) -> Any:
    return copy.deepcopy(mapped(_detached, args))


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _direct(listing: Listing) -> Callable[..., Any]:
    for step in listing.steps:
        step.function = private.without_wrapper(step.function)
    return listing.function()


def _key(args: tuple[Any, ...]) -> Hashable | None:
    """All that the calls may depend on. None if there are strings, sequences or the like."""
    key: list[Hashable] = []
    for arg in args:
        if type(arg) is Tensor:
            key += (arg.shape, arg.stride(), arg.dtype, arg.device)
        elif arg is None or isinstance(arg, int):
            key.append(arg)
        elif isinstance(arg, float):
            key.append(arg.hex())  # NaN is not equal to itself, and -0.0 is equal to 0.0.
        elif isinstance(arg, tuple) and all(isinstance(item, int | float) for item in arg):
            key.append(repr(arg))
        else:
            return None
    return tuple(key)
