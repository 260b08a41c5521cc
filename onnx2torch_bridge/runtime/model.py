"""An optimized module with what it takes to call it by onnxruntime's rules."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import onnx
import torch

from ..errors import InputError, NodeError
from ..reading.arrays import numpy_outputs
from ..reading.signature import Signature, fits
from ..reading.value_types import OptionalType, TensorType
from .description import metadata_of, node_args, overridable_types
from .devices import CPU
from .element_types import NUMPY_DTYPES
from .errors import Fail, InvalidArgument, StatusError
from .feeds import reader_for
from .lookups import Lookup
from .options import RunOptions
from .profiling import Profile

_BAD_INDEX = re.compile("out of (range|bounds)")


class LoadedModel:
    def __init__(
        self,
        build: Callable[[frozenset[str]], tuple[Any, dict[str, list[Lookup]]]],
        header: onnx.ModelProto,
        device: torch.device,
    ) -> None:
        """`build` makes the optimized module, with the named initializers turned into inputs."""
        module, lookups = build(frozenset())
        signature: Signature = module.signature
        self._module = module
        self._module_taking = lru_cache(maxsize=1)(build)
        self.signature = signature
        self.device = device
        self.profile: Profile | None = None
        defaulted = overridable_types(header)
        self._fixed_weights = frozenset(defaulted).difference(signature.optional_inputs)
        self.input_types = {**signature.inputs, **defaulted}
        self.inputs = node_args(signature.inputs, signature.inputs, header.graph.input)
        self.overridable = node_args(defaulted, defaulted, header.graph.input)
        self.outputs = node_args(signature.output_names, signature.outputs, header.graph.output)
        self.metadata = metadata_of(module.onnx_info, header)
        self._readers = {
            name: reader_for(name, kind, device, lookups.get(name, ()))
            for name, kind in self.input_types.items()
        }
        self._positional = [(name, self._readers[name]) for name in signature.inputs]
        self._required = {
            name for name, kind in signature.inputs.items() if not isinstance(kind, OptionalType)
        }
        self._positions = {name: index for index, name in enumerate(signature.output_names)}
        self._has_one_output = len(signature.output_names) == 1
        self._gives_plain_arrays = device == CPU and all(
            isinstance(kind, TensorType) and kind.element_type in NUMPY_DTYPES
            for kind in signature.outputs.values()
        )

    def check_complete(self, feed: Mapping[str, Any]) -> None:
        if not feed.keys() >= self._required:
            missing = [name for name in self.signature.inputs if name in self._required - {*feed}]
            # Programs match this sentence, so it has onnxruntime's form.
            raise ValueError(
                f"Required inputs ({missing}) are missing from input feed ({list(feed)})."
            )

    def positions(self, names: Sequence[str] | None) -> list[int] | None:
        """Where the named outputs are among the results. None stands for all of them."""
        if not names:
            return None
        if isinstance(names, str):
            raise TypeError(f"The output names must be a list, not the string {names!r}.")
        try:
            return [self._positions[name] for name in names]
        except KeyError as error:
            raise InvalidArgument.saying(
                f"Invalid output name: {error}. The model gives {list(self._positions)}."
            ) from None

    def run(self, feed: Mapping[str, Any], options: RunOptions | None) -> Sequence[Any]:
        """Every output, on the device and in memory that nothing else uses."""
        self.check_complete(feed)
        values = [read(feed.get(name)) for name, read in self._positional]
        overrides = self._overrides(feed) if len(feed) > len(self._required) else {}
        if options is not None and options.terminate:
            raise _terminated()
        try:
            if self.profile is None and not overrides:
                results = self._module.forward(*values)
            else:
                with self.profile.timing("model_run") if self.profile else nullcontext():
                    results = self._run_overriding(values, overrides)
        except InputError as error:
            given = {**dict(zip(self.signature.inputs, values, strict=True)), **overrides}
            raise InvalidArgument.saying(self._misfit(given) or error) from error
        except NodeError as error:
            is_bad_index = isinstance(error.__cause__, IndexError) or _BAD_INDEX.search(str(error))
            raise (InvalidArgument if is_bad_index else Fail).saying(error) from error
        if options is not None and options.terminate:
            raise _terminated()
        return (results,) if self._has_one_output else results

    def to_numpy(self, results: Sequence[Any]) -> list[Any]:
        if self._gives_plain_arrays:
            return [result.numpy() for result in results]
        return numpy_outputs(self.signature, results[0] if self._has_one_output else results)

    def _run_overriding(self, values: list[Any], overrides: dict[str, Any]) -> Any:
        # The module has packed a layer's weights, so feeding one takes a module of its own.
        weights = self._fixed_weights.intersection(overrides)
        module = self._module_taking(weights)[0] if weights else self._module
        return module.forward(**dict(zip(self.signature.inputs, values, strict=True)), **overrides)

    def _overrides(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        for name in feed:
            if name not in self._readers:
                raise InvalidArgument.saying(
                    f"Invalid input name: {name!r}. The model takes {list(self.signature.inputs)}."
                )
        return {
            name: self._readers[name](value)
            for name, value in feed.items()
            if name not in self.signature.inputs
        }

    def _misfit(self, given: Mapping[str, Any]) -> str | None:
        """Opens with the words by which programs tell onnxruntime's two complaints apart."""
        for name, value in given.items():
            kind = self.input_types[name]
            if isinstance(kind, TensorType) and not fits(kind.shape, value.shape):
                has_rank = len(kind.shape or ()) == len(value.shape)
                problem = "Got invalid dimensions" if has_rank else "Invalid rank"
                return f"{problem} for input: {name!r} must be {kind}, not {list(value.shape)}."
        return None


def _terminated() -> StatusError:
    return Fail.saying("The run was stopped, since the terminate flag of its RunOptions is set.")
