"""SessionOptions and RunOptions. `loading.py` honours those that could change an answer."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from .enums import ExecutionMode, ExecutionOrder, GraphOptimizationLevel
from .enums import OrtExecutionProviderDevicePolicy as Policy
from .errors import Fail, unsupported
from .providers import OrtEpDevice, Requests, get_available_providers, requests_of
from .values import OrtValue


@dataclass(kw_only=True, eq=False, slots=True, weakref_slot=True)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes_by_name: dict[str, int] = field(default_factory=dict, repr=False)
    _sizes_by_denotation: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)
    _providers: Requests = field(default_factory=dict, repr=False)
    _is_canceled: bool = field(default=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int, /) -> None:
        self._sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int, /) -> None:
        self._sizes_by_denotation[denotation.lower()] = int(size)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        self._initializers[name] = value

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue], /
    ) -> None:
        if len(names) != len(values):
            raise RuntimeError(f"Got {len(names)} names and {len(values)} values.")
        self._initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(self, *args: Any) -> NoReturn:
        raise unsupported("external data in memory", "Use add_external_initializers.")

    def add_provider(self, name: str, options: dict[str, str], /) -> None:
        self._providers.update(requests_of([name], [options]))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: dict[str, str], /
    ) -> None:
        for device in devices:
            self.add_provider(device.ep_name, options)

    def set_provider_selection_policy(self, policy: Policy, /) -> None:
        if policy in (Policy.PREFER_GPU, Policy.MAX_PERFORMANCE):
            self.add_provider(get_available_providers()[0], {})

    def set_provider_selection_policy_delegate(self, delegate: Any, /) -> NoReturn:
        raise unsupported("a delegate that selects providers", "Pass providers= instead.")

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_load_cancellation_flag(self, value: bool, /) -> None:
        self._is_canceled = value

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise Fail.saying(
            f"The operators in {path!r} are compiled for onnxruntime, and cannot run on torch. "
            "Write them with onnx2torch_bridge.register_op."
        )

    def _snapshot(self) -> Self:
        """A copy that later changes do not reach."""
        snapshot = copy.copy(self)
        for name in SessionOptions.__dataclass_fields__:
            setattr(snapshot, name, copy.copy(getattr(self, name)))
        return snapshot


@dataclass(kw_only=True, eq=False, slots=True, weakref_slot=True)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any, /) -> NoReturn:
        raise unsupported("LoRA adapters")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"The options have no entry {key!r}.")
    return entries[key]
