"""Records the torch calls that a function makes for inputs of one shape.

What depends only on shapes and weights is computed while recording, and kept as a constant. The
Python around the calls, such as checks, size arithmetic and choices of kernel, leaves no trace.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .listing import Instruction, Listing, Ref, leaves, mapped, name_of, refs

Result = TypeVar("Result")
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]

CONSTANT_BYTES = 16 << 20
"""How much one recording may compute ahead of time. Beyond that, it records the calls."""

_COMPILABLE = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.bool)
_ASK_FOR_NO_VALUES = frozenset(
    {
        *("__get__", "__len__", "size", "dim", "ndimension", "numel", "nelement", "stride"),
        *("is_floating_point", "is_complex", "is_contiguous", "element_size", "result_type"),
    }
)
_SIZED_BY_VALUES = frozenset(
    {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
)
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
        *("iand", "ior", "ixor", "ilshift", "irshift"),
    )
)


class Compiling(Enum):
    NOTHING = auto()
    KERNELS = auto()
    WHOLE = auto()


class _Thread(threading.local):
    recorder: "Recorder | None" = None


current = _Thread()


def is_known_ahead(tensor: Tensor) -> bool:
    """Whether a recording is under way that would keep this tensor as a constant."""
    return current.recorder is not None and current.recorder.find(tensor) is tensor


def is_for_compiler() -> bool:
    """Whether the calls being made will be compiled, so that elementwise steps cost little."""
    return current.recorder is not None and current.recorder.compiling is Compiling.WHOLE


def is_recording() -> bool:
    """If not, these shapes may never come again."""
    return current.recorder is not None


def may_compile() -> bool:
    """Whether a kernel may compile code of its own for the shapes at hand."""
    return current.recorder is not None and current.recorder.compiling is Compiling.KERNELS


@contextmanager
def unrecorded() -> Iterator[None]:
    """For work on constants alone."""
    recorder, current.recorder = current.recorder, None
    if recorder is not None:
        recorder.__exit__(None, None, None)  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        if recorder is not None:
            recorder.__enter__()  # type: ignore[no-untyped-call]
        current.recorder = recorder


def as_one_step(function: Callable[..., Result], *args: Tensor) -> Result:
    """Has the recording keep the call itself, in place of the calls that it makes."""
    recorder = current.recorder
    with unrecorded():
        result = function(*args)
        if recorder is not None:
            recorder.note(function, args, {}, result, is_torch_call=False)
    return result


def record(
    function: Callable[..., Any], args: Sequence[Any], compiling: Compiling = Compiling.NOTHING
) -> tuple[Any, Listing | None]:
    """The result of the call, and its listing unless the calls made depend on tensors' values."""
    recorder = Recorder(compiling)
    # Aliases, since one tensor may be passed twice now and not the next time.
    args = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    recorder.start(args)
    current.recorder = recorder
    try:
        with recorder:
            results = function(*args)
    finally:
        current.recorder = None
    return recorder.finish(results)


class Recorder(TorchFunctionMode):
    def __init__(self, compiling: Compiling) -> None:
        super().__init__()
        self.compiling = compiling
        self._steps: list[Instruction] = []
        self._writes: set[int] = set()
        self._values: dict[int, tuple[weakref.ref[Tensor], Ref]] = {}
        self._owners: dict[Ref, Ref | None] = {}
        self._bases: dict[Ref, tuple[Ref, Geometry]] = {}
        """For each view, the value that its chain of views began with, and how that lies."""
        self._inputs: list[Ref] = []
        self._written: set[Ref | None] = set()
        self._count = 0
        self._budget = CONSTANT_BYTES
        self._is_valid = True

    def start(self, args: Sequence[Any]) -> None:
        self._inputs = [self.add(arg) or self.new_ref() for arg in args]

    def new_ref(self) -> Ref:
        self._count += 1
        return Ref(self._count)

    def add(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self._values[id(value)] = (weakref.ref(value), ref := self.new_ref())
        return ref

    def find(self, value: Any) -> Any:
        """The Ref of a tensor that differs from call to call, or else the value itself."""
        found = self._values.get(id(value))
        return found[1] if found is not None and found[0]() is value else value

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.note(func, args, kwargs, result)
        return result

    def note(
        self, func: Any, args: Any, kwargs: dict[str, Any], result: Any, is_torch_call: bool = True
    ) -> None:
        name = name_of(func).partition(".")[0]
        made = [leaf for leaf in leaves(result) if isinstance(leaf, Tensor)]
        if not self._is_valid or (not made and name in _ASK_FOR_NO_VALUES):
            return
        step = Instruction(None, func, mapped(self.find, args), mapped(self.find, kwargs))
        written = _written_by(name, args, kwargs)
        if written is not None:
            self._is_valid = type(self.find(written)) is Ref
            self._writes.add(len(self._steps))
            self._written.add(self._owner(written))
        elif not step.reads:
            size = sum(each.nbytes for each in made if not _shares(each, args))
            if size <= self._budget:
                self._budget -= size
                return
        elif not made or _is_sized_by_values(name, args):
            self._is_valid = False
        if args and result is args[0] and written is None:
            return
        source = self._owner(args[0]) if args else None
        if written is None and self._is_plain_view(step, args, result):
            self._note_view(step, args[0], result)
            self._owners[self.find(result)] = source
            return
        step.result = mapped(self.add, result)
        # A bad index or divisor would end the process in compiled code, so integers stay out.
        given = [x for x in leaves((args, kwargs)) if type(self.find(x)) is Ref]
        step.compilable = is_torch_call and all(x.dtype in _COMPILABLE for x in (*given, *made))
        for each in made:
            self._owners[self.find(each)] = source if _shares(each, args) else self.find(each)
        self._steps.append(step)

    def _is_plain_view(self, step: Instruction, args: Any, result: Any) -> bool:
        """A compiler may change strides, and has no use for this."""
        return (
            self.compiling is not Compiling.WHOLE
            and isinstance(result, Tensor)
            and result.numel() > 0
            and step.reads == list(step.args[:1])
            and _shares(result, args)
            and result.dtype == args[0].dtype
            and not (result.is_complex() or result.is_neg())
        )

    def _note_view(self, step: Instruction, source: Tensor, view: Tensor) -> None:
        """A chain of views becomes one call, or none if it ends where it began."""
        base, began = self._bases.get(step.args[0]) or (step.args[0], _geometry(source))
        shape, strides, offset = geometry = _geometry(view)
        if geometry == began:
            self._values[id(view)] = (weakref.ref(view), base)
            return
        step.result = self.add(view)
        self._steps.append(step)
        if offset == began[2]:
            step.args = (base, shape, strides)
        elif self._owner(source) in self._inputs:
            return  # The next call's input may start elsewhere in its memory.
        else:
            step.args = (base, *geometry)
        step.function, step.kwargs = torch.as_strided, {}
        self._bases[step.result] = (base, began)

    def _owner(self, tensor: Tensor) -> Ref | None:
        """The value whose memory this one lies in."""
        ref = self.find(tensor)
        return self._owners.get(ref, ref) if type(ref) is Ref else None

    def finish(self, results: Any) -> tuple[Any, Listing | None]:
        if not self._is_valid:
            return results, None
        constants = {
            _memory(leaf)
            for step in self._steps
            for leaf in leaves((step.args, step.kwargs))
            if isinstance(leaf, Tensor) and not leaf.is_mkldnn
        }

        def released(value: Any) -> Any:
            """Whoever gets a result may write to it, so no result is a constant."""
            if not isinstance(value, Tensor):
                return value
            if (source := self.find(value)) is not value and _memory(value) not in constants:
                return value
            self._steps.append(Instruction(self.add(copy := value.clone()), torch.clone, (source,)))
            return copy

        results = mapped(released, results)
        output = mapped(self.find, results)
        if not all(isinstance(leaf, Ref | int | float | None) for leaf in leaves(output)):
            return results, None
        needed, kept = set(refs(output)), []
        for index, step in reversed(list(enumerate(self._steps))):
            if index in self._writes or not needed.isdisjoint(refs(step.result)):
                needed.update(step.reads)
                kept.append(step)
                # A compiler could turn a view into a copy, which a write would then miss.
                touched = (*step.reads, *refs(step.result))
                step.compilable &= self._written.isdisjoint(self._owners.get(r, r) for r in touched)
        return results, Listing(self._inputs, kept[::-1], output)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _shares(result: Tensor, args: Any) -> bool:
    source = args[0] if args else None
    is_dense = isinstance(source, Tensor) and not source.is_mkldnn
    return is_dense and _memory(result) == _memory(args[0])


def _written_by(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    is_in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return args[0] if is_in_place or kwargs.get("inplace") else kwargs.get("out")


def _is_sized_by_values(name: str, args: Any) -> bool:
    if name == "__getitem__":
        return any(getattr(index, "dtype", None) == torch.bool for index in leaves(args[1]))
    return name in _SIZED_BY_VALUES
