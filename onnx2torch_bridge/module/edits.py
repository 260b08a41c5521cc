"""Notices that a module was edited, and finds out what that did to its shapes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ..errors import InputError
from ..passes.samples import guessed_shapes
from ..reading.signature import Shape, Signature
from ..reading.value_types import Dim, TensorType
from .origin import ORIGIN
from .output_shapes import ShapeInterpreter, shape_of

Module = TypeVar("Module", bound=nn.Module)
InputShapes = dict[str, tuple[int, ...]]
Changes = dict[str, tuple[Dim, ...] | None]
"""The shapes of those outputs that are no longer as declared."""

_LONGEST_SETTING = 16
_TORCH_STATE = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True)
class Findings:
    shapes: Changes
    misfit: str | None = None
    """Names the node at which the shapes no longer fit, whatever the inputs are."""


_FINDINGS: WeakKeyDictionary[nn.Module, tuple[str, Findings]] = WeakKeyDictionary()


def fingerprint(root: fx.GraphModule) -> str:
    """Of all that shapes depend on: classes, settings, steps and the shapes of weights."""
    facts: list[Any] = [root.code]
    pending: list[nn.Module] = [root]
    seen = {id(root)}
    while pending:
        module = pending.pop()
        members = vars(module)
        facts.append(type(module).__name__)
        for name in sorted(members.keys() - _TORCH_STATE):
            value = members[name]
            if name == "steps" and isinstance(value, tuple):
                facts.append([step[1:4:2] for step in value if isinstance(step, tuple)])
            elif name[0] != "_" and _is_setting(value):
                facts.append(value)
        for tensors in (module._parameters, module._buffers):
            facts += [_sizes(tensor) for tensor in tensors.values() if tensor is not None]
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def _is_setting(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= _LONGEST_SETTING and all(map(_is_setting, value))
    return isinstance(value, int | float | str)


def _sizes(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def findings(module: fx.GraphModule, declared: Signature) -> Findings | None:
    """None for a module that is as conversion left it."""
    now = fingerprint(module)
    if now == declared.fingerprint:
        return None
    if module not in _FINDINGS or _FINDINGS[module][0] != now:
        if torch.compiler.is_compiling():  # One trace cannot run inside another.
            return None
        _FINDINGS[module] = now, _examine(_stand_in(module), declared)
    return _FINDINGS[module][1]


def after_edits(module: fx.GraphModule, declared: Signature) -> Signature:
    found = findings(module, declared)
    if found is None:
        return declared
    outputs = declared.outputs | {
        name: replace(kind, shape=found.shapes[name])
        for name, kind in declared.outputs.items()
        if isinstance(kind, TensorType) and name in found.shapes
    }
    proven = {name: shape for name, shape in declared.proven.items() if name not in found.shapes}
    return replace(declared, outputs=outputs, proven=proven)


def _stand_in(module: Module) -> Module:
    """Shares the weights. A run without data must not reach hooks, or leave anything behind."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), training=False, _compiled_call_impl=None)
    vars(other).update({name: type(vars(module)[name])() for name in _HOOKS})
    vars(other).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    children = module._modules.items()
    vars(other)["_modules"] = {k: None if v is None else _stand_in(v) for k, v in children}
    return other


class _Trial:
    """One run without data."""

    def __init__(self, module: fx.GraphModule, declared: Signature, shapes: InputShapes) -> None:
        self.shapes = shapes
        self.run = ShapeInterpreter(module)
        self.results: list[Shape] = []
        self.error: InputError | None = None
        try:
            results = self.run.run_on(declared.inputs, shapes)
        except InputError as error:
            self.error = error
        else:
            self.results = [*map(shape_of, results if isinstance(results, tuple) else [results])]


def _examine(module: fx.GraphModule, declared: Signature) -> Findings:
    try:
        guesses = list(guessed_shapes(declared, {}))
    except InputError:
        guesses = []
    failed: list[_Trial] = []
    passed: list[_Trial] = []
    while guesses and len(passed) < 2:
        trial = _Trial(module, declared, guesses.pop(0))
        if trial.error:
            failed.append(trial)
            continue
        passed.append(trial)
        if len(trial.results) != len(declared.output_names):  # The user has edited the graph.
            return Findings({})
        if not _changes(declared, passed):
            break
        # A second run shows which sizes vary, best if all of its open sizes are other ones.
        guesses.sort(key=partial(_sizes_in_common, trial.shapes))
    is_misfit = failed and not passed and declared.fingerprint and _fails_at_any_size(failed)
    return Findings(_changes(declared, passed), str(failed[0].error) if is_misfit else None)


def _sizes_in_common(some: InputShapes, others: InputShapes) -> int:
    return sum(a == b for name in some for a, b in zip(some[name], others[name], strict=True))


def _changes(declared: Signature, trials: Sequence[_Trial]) -> Changes:
    symbols = {
        size: [trial.shapes[name][axis] for trial in trials]
        for name, kind in declared.inputs.items()
        if isinstance(kind, TensorType)
        for axis, size in enumerate(kind.shape or ())
        if isinstance(size, str)
    }
    changes: Changes = {}
    for position, name in enumerate(declared.output_names):
        kind = declared.outputs[name]
        if not isinstance(kind, TensorType) or kind.shape is None:
            continue
        shapes = [shape for trial in trials if (shape := trial.results[position]) is not None]
        now: tuple[Dim, ...] | None = kind.shape
        if len(set(map(len, shapes))) > 1:
            now = None
        elif shapes:
            columns = list(map(list, zip(*shapes, strict=True)))
            was = kind.shape if len(columns) == len(kind.shape) else (0,) * len(columns)
            now = tuple(_size(*each, symbols) for each in zip(was, columns, strict=True))
        elif declared.fingerprint:  # Without one, nothing says that there was an edit.
            now = tuple(None if isinstance(size, int) else size for size in kind.shape)
        if now != kind.shape:
            changes[name] = now
    return changes


def _size(was: Dim, found: list[int | None], symbols: dict[str, list[int]]) -> Dim:
    if not isinstance(was, int) and (None in found or symbols.get(was or "", found) == found):
        return was
    if len(set(found)) == 1:
        return found[0]
    names = [symbol for symbol, sizes in symbols.items() if sizes == found]
    return names[0] if len(names) == 1 else None


def _fails_at_any_size(trials: Sequence[_Trial]) -> bool:
    """Open sizes were guessed, so a failure only counts if they cannot have caused it."""
    first = trials[0]
    node = first.run.failed
    if node is None or (ORIGIN in node.meta and node.meta[ORIGIN].custom_class):
        return False
    if all(t.shapes[name][1:] == s[1:] for t in trials for name, s in first.shapes.items()):
        return True  # Only the batch was guessed.
    # Small guesses may fail at an earlier node.
    alike = [t for t in trials if t.run.failed and t.run.failed.name == node.name]
    mismatches = set(map(_mismatch, alike))
    return len(alike) > 2 and len(mismatches) == 1 and None not in mismatches


def _mismatch(trial: _Trial) -> Any:
    """What the failing node objects to: a layer to its input's width, a Reshape to a ratio."""
    node = trial.run.failed
    assert node is not None
    if node.op != "call_module":
        return None
    called = trial.run.fetch_attr(str(node.target))
    x, *rest = trial.run.fetch_args_kwargs_from_env(node)[0]
    if getattr(called, "onnx_op", None) == ("", "Reshape"):
        sizes = (size or x.shape[axis] for axis, size in enumerate(rest[0]))
        return x.numel() / (prod(sizes) or 1)
    if isinstance(called, nn.Linear | nn.LayerNorm | nn.RMSNorm):
        return x.shape[-1]
    expected = getattr(called, "in_channels", None) or getattr(called, "num_features", None)
    return x.shape[1] if expected and x.ndim > 1 and x.shape[1] != expected else None
