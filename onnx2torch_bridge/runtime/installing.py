"""Makes `import onnxruntime` give this package. It imports neither torch nor numpy."""

import json
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

API_VERSION = "1.32.0"
"""The release of onnxruntime whose API this package follows."""

_NAME = "onnxruntime"
_PACKAGE = __name__.rpartition(".")[0]
_SETTINGS_VARIABLE = "ONNX2TORCH_BRIDGE_EXEC"

_lock = threading.RLock()
_real_modules: dict[str, ModuleType] = {}
"""Kept while they are out of `sys.modules`, since onnxruntime's library loads only once."""


class _StandIn:
    """Answers the import system and importlib.metadata when they ask for onnxruntime."""

    is_active = False
    """It never leaves `sys.meta_path`, which another thread may be walking through."""
    device: str | None = None
    operator_modules: Sequence[str] = ()
    operator_folder = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != _NAME or not self.is_active:
            return None
        part = rest.partition(".")[0]
        # The real package's tools, such as its quantizer, are Python written against this API.
        if part not in ("", "capi") and (folders := _real_folders()):
            return PathFinder.find_spec(name, folders if rest == part else path)
        if part not in ("", "capi", "transformers") or not (ours := find_spec(_our_name(name))):
            return None
        alias = ModuleSpec(name, self, origin=ours.origin)  # type: ignore[arg-type]
        alias.submodule_search_locations = ours.submodule_search_locations
        return alias

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_our_name(module.__name__))
        if self.operator_modules and self.operator_folder not in sys.path:
            sys.path.append(self.operator_folder)
        for name in self.operator_modules:
            import_module(name)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        # A caller that names folders, as pip does, asks what is really there.
        is_asked = context is None or (context.name in (None, _NAME) and context.path is sys.path)
        if self.is_active and is_asked and not _real_folders():
            yield _distribution()


_stand_in = _StandIn()


def install(device: "torch.device | str | None" = None) -> None:
    """Makes `import onnxruntime` give this package, in this process and those that it forks.

    Args:
        device: Where every new session runs, whatever providers it asks for.
    """
    if device is not None:
        from ..conversion import usable_device

        device = str(usable_device(device))
    if users := _users_of_the_real_one():
        warnings.warn(
            f"These modules imported onnxruntime before install(), and keep using it: "
            f"{', '.join(users[:5])}. Call install() before you import them.",
            stacklevel=2,
        )
    _stand_in.device = device
    _put_in()


def uninstall() -> None:
    """Undoes `install` for later imports and sessions."""
    _stand_in.device = None
    _take_out()


def forced_device() -> str | None:
    return _stand_in.device


@contextmanager
def suspended() -> Iterator[None]:
    """Meanwhile, `import onnxruntime` gives the real one, or fails."""
    with _lock:
        was_installed = _stand_in.is_active
        ours = _take_out()
        try:
            yield
        finally:
            if was_installed:
                _put_in()
                sys.modules.update(ours)


def environment_for(device: str | None, operator_modules: Sequence[str]) -> dict[str, str]:
    """The environment in which every Python process starts with this package installed."""
    here = Path(__file__).parent
    paths = [str(here / "startup"), os.environ.get("PYTHONPATH", "")]
    if (root := str(here.parents[1])) == sys.path[0]:  # `python -m` found us in its own folder.
        paths.append(root)
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        _SETTINGS_VARIABLE: json.dumps([device, list(operator_modules), os.getcwd()]),
    }


def install_from_environment() -> None:
    if settings := os.environ.get(_SETTINGS_VARIABLE):
        _stand_in.device, _stand_in.operator_modules, _stand_in.operator_folder = json.loads(
            settings
        )
        _put_in()


def _put_in() -> None:
    with _lock:
        if not _stand_in.is_active:
            _real_modules.update(_unload())
            _stand_in.is_active = True
        if _stand_in not in sys.meta_path:
            sys.meta_path.insert(0, _stand_in)


def _take_out() -> dict[str, ModuleType]:
    """Gives the modules that stood under onnxruntime's name."""
    with _lock:
        if not _stand_in.is_active:
            return {}
        _stand_in.is_active = False
        ours = _unload()
        sys.modules.update(_real_modules)
        _real_modules.clear()
        return ours


def _unload() -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _NAME]
    return {name: sys.modules.pop(name) for name in names}


def _our_name(name: str) -> str:
    return _PACKAGE + name.removeprefix(_NAME)


def _real_folders() -> list[str]:
    spec = PathFinder.find_spec(_NAME)
    # Without an origin it is any folder of that name.
    return list(spec.submodule_search_locations or ()) if spec and spec.origin else []


def _users_of_the_real_one() -> list[str]:
    real = sys.modules.get(_NAME)
    if real is None or real is sys.modules[_PACKAGE]:
        return []
    handles = {id(real), id(getattr(real, "InferenceSession", real))}
    return [
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType
        and name.partition(".")[0] != _NAME
        and not handles.isdisjoint(map(id, list(vars(module).values())))
    ]


@cache
def _distribution() -> Any:
    from importlib.metadata import Distribution  # Too slow to import as each process starts.

    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {API_VERSION}\n",
        "top_level.txt": _NAME,
    }

    class StandInDistribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parents[2] / path

    return StandInDistribution()
