"""Names that programs import or annotate with, and whose use is refused."""

from typing import Any, NoReturn

from .errors import unsupported


class _Refused:
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        raise unsupported(cls.__name__)


class AdapterFormat(_Refused):
    @staticmethod
    def read_adapter(file_path: Any) -> NoReturn:
        raise unsupported("LoRA adapters")


class LoraAdapter(_Refused):
    pass


class ModelCompiler(_Refused):
    pass


class OrtSyncStream(_Refused):
    pass


class SparseTensor(_Refused):
    @staticmethod
    def sparse_coo_from_numpy(*args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported("sparse inputs")

    sparse_csr_from_numpy = sparse_coo_from_numpy


def register_execution_provider_library(registration_name: str, library_path: str) -> NoReturn:
    raise unsupported("provider libraries", "Choose a torch device with install(device=).")


def unregister_execution_provider_library(registration_name: str) -> NoReturn:
    raise unsupported("provider libraries")
