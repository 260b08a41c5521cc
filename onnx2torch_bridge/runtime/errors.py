"""onnxruntime's exception types, which programs catch by name."""

from typing import ClassVar, Self

from ..errors import BridgeError


class StatusError(BridgeError):
    status: ClassVar[str]

    @classmethod
    def saying(cls, reason: object) -> Self:
        """Starts as onnxruntime's messages do, since programs search them for the status."""
        return cls(f"[ONNXRuntimeError] : {cls.status} : {reason}")

    @property
    def reason(self) -> str:
        return str(self).partition(f"{self.status} : ")[2]


class Fail(StatusError):
    status = "1 : FAIL"


class InvalidArgument(StatusError):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(StatusError):
    status = "3 : NO_SUCHFILE"


class NoModel(StatusError):
    status = "4 : NO_MODEL"


class EngineError(StatusError):
    status = "5 : ENGINE_ERROR"


class RuntimeException(StatusError):
    status = "6 : RUNTIME_EXCEPTION"


class InvalidProtobuf(StatusError):
    status = "7 : INVALID_PROTOBUF"


class ModelLoaded(StatusError):
    status = "8 : MODEL_LOADED"


class NotImplemented(StatusError):
    status = "9 : NOT_IMPLEMENTED"


class InvalidGraph(StatusError):
    status = "10 : INVALID_GRAPH"


class EPFail(StatusError):
    status = "11 : EP_FAIL"


class ModelLoadCanceled(StatusError):
    status = "12 : MODEL_LOAD_CANCELED"


class ModelRequiresCompilation(StatusError):
    status = "13 : MODEL_REQUIRES_COMPILATION"


class NotFound(StatusError):
    status = "14 : NOT_FOUND"


class DeviceReset(StatusError):
    status = "15 : DEVICE_RESET"


def unsupported(what: str, way_out: str = "Use the real onnxruntime for that.") -> StatusError:
    return NotImplemented.saying(f"onnx2torch_bridge does not support {what}. {way_out}")
