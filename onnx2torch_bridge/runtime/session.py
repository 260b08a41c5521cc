"""InferenceSession. Its private attributes have onnxruntime's names, since programs read them."""

import os
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from ..errors import BridgeError, brief
from .binding import IOBinding
from .description import ModelMetadata, NodeArg
from .devices import OrtMemoryInfo
from .errors import StatusError
from .feeds import holds_tensors
from .loading import load
from .model import LoadedModel
from .options import RunOptions, SessionOptions
from .profiling import Profile
from .providers import (
    OrtEpDevice,
    Placement,
    Providers,
    Requests,
    ep_device_of,
    placements,
    requests_of,
)
from .values import OrtValue


class InferenceSession:
    """Runs a model as `optimize(convert(model))`, on the device that its providers choose."""

    _sess: LoadedModel

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"A model is a path or bytes, not {type(path_or_bytes)}.")
        if sess_options and not isinstance(sess_options, SessionOptions):
            raise TypeError(
                f"sess_options must be this package's SessionOptions, not {type(sess_options)}."
            )
        self.__source = os.fspath(path_or_bytes)
        self._model_path = self.__source if isinstance(self.__source, str) else None
        self._model_bytes = self.__source if isinstance(self.__source, bytes) else None
        self._sess_options = (sess_options or SessionOptions())._snapshot()
        self._enable_fallback = bool(int(kwargs.get("enable_fallback", 1)))
        self.__workers = ThreadPoolExecutor(thread_name_prefix="run_async")
        try:
            requests = requests_of(providers, provider_options)
        except ValueError as error:
            if not self._enable_fallback:
                raise
            warnings.warn(f"{error} Falling back to the default provider.", stacklevel=2)
            requests = {}
        options = self._sess_options
        profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._profiling_start_time_ns = profile.start_ns if profile else 0
        with profile.timing("session_initialization") if profile else nullcontext():
            self.__place(requests or options._providers, None)
        self._sess.profile = profile

    def __place(self, requests: Requests, loaded: LoadedModel | None) -> None:
        *preferred, last = placements(requests)
        for placement in preferred:
            placement.check_options()
            try:
                return self.__load(placement, loaded)
            except (BridgeError, RuntimeError, TypeError) as error:
                if not self._enable_fallback:
                    raise
                message = f"Falling back from {placement.device}: {brief(error)}"
                warnings.warn(message, stacklevel=3)
        last.check_options()
        return self.__load(last, loaded)

    def __load(self, placement: Placement, loaded: LoadedModel | None) -> None:
        if loaded is None or loaded.device != placement.device:
            self._sess = load(self.__source, self._sess_options, placement.device)
            self._sess.profile = loaded.profile if loaded else None
        self._inputs_meta = self._sess.inputs
        self._outputs_meta = self._sess.outputs
        self._overridable_initializers = self._sess.overridable
        self._model_meta = self._sess.metadata
        self._provider_options = placement.reported()
        self._providers = list(self._provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Gives numpy arrays, or tensors on the session's device if it is fed a tensor."""
        model = self._sess
        positions = model.positions(output_names)
        results = model.run(input_feed, run_options)
        values = list(results) if holds_tensors(input_feed) else model.to_numpy(results)
        return values if positions is None else [values[position] for position in positions]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], Any],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Later calls `callback(results, user_data, error)` on another thread."""
        self._sess.check_complete(input_feed)
        feed = dict(input_feed)

        def work() -> None:
            try:
                results, problem = InferenceSession.run(self, output_names, feed, run_options), ""
            except Exception as error:
                results, problem = (
                    [],
                    error.reason if isinstance(error, StatusError) else str(error),
                )
            try:
                callback(results, user_data, problem)
            except Exception:  # The pool would keep it silent.
                traceback.print_exc()

        self.__workers.submit(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        model = self._sess
        names = model.signature.output_names
        positions = model.positions(output_names) or range(len(names))
        results = model.run(input_dict_ort_values, run_options)
        return [OrtValue._of(results[at], model.signature.outputs[names[at]]) for at in positions]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if iobinding._session is not self:
            raise ValueError("This IOBinding belongs to another session.")
        iobinding._run(self._sess, run_options)

    create_ortvalue_from_shape_and_type = staticmethod(OrtValue.ortvalue_from_shape_and_type)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> Requests:
        return self._provider_options

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        """Loads the model again if that changes the device."""
        self.__place(requests_of(providers, provider_options), self._sess)

    def disable_fallback(self) -> None:
        self._enable_fallback = False

    def enable_fallback(self) -> None:
        self._enable_fallback = True

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo.of(self._sess.device) for _ in self._inputs_meta]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [OrtMemoryInfo.of(self._sess.device) for _ in self._outputs_meta]

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        return [ep_device_of(self._sess.device.type) for _ in self._inputs_meta]

    def end_profiling(self) -> str:
        """Writes the trace and gives its path, which is empty if profiling was off."""
        profile, self._sess.profile = self._sess.profile, None
        return profile.write() if profile else ""

    def get_profiling_start_time_ns(self) -> int:
        return self._profiling_start_time_ns

    # These tune onnxruntime's own kernels, and have nothing to act on.

    def get_tuning_results(self) -> list[Any]:
        return []

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        pass

    def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
        pass

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        pass
