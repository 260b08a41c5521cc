"""IOBinding: inputs and outputs that stay in the caller's memory, on any device."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..reading.arrays import numpy_outputs
from ..reading.signature import Signature
from .devices import CPU, torch_device
from .errors import StatusError
from .model import LoadedModel
from .options import RunOptions
from .values import OrtValue, value_at

if TYPE_CHECKING:
    from .session import InferenceSession


class IOBinding:
    def __init__(self, session: "InferenceSession") -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._allocated_on: dict[str, torch.device] = {}
        """The outputs for which the caller gave a device, and no memory."""

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = torch_device(device_type, device_id)
        self.bind_ortvalue_input(name, value_at(buffer_ptr, device, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        names = self._session._sess.input_types
        if name not in names:
            raise RuntimeError(f"There is no input {name!r}; the model takes {list(names)}.")
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = torch_device(device_type, device_id)
        if buffer_ptr is None:
            self._outputs[name] = OrtValue._of(None)
            self._allocated_on[name] = device
        elif element_type is None or shape is None:
            raise ValueError("An output with a buffer_ptr needs an element_type and a shape.")
        else:
            self.bind_ortvalue_output(name, value_at(buffer_ptr, device, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._allocated_on.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return list(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        copies = []
        for name, value in self._outputs.items():
            alone = Signature({}, {name: value._type}, (name,))
            copies += numpy_outputs(alone, _moved(value._data, CPU, copy=True))
        return copies

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._allocated_on.clear()

    def synchronize_inputs(self) -> None:
        if (device := self._session._sess.device) != CPU:
            torch.accelerator.synchronize(device)

    synchronize_outputs = synchronize_inputs

    def _run(self, model: LoadedModel, options: RunOptions | None) -> None:
        if not self._outputs:
            raise RuntimeError("Error in execution: no output is bound.")
        try:
            positions = model.positions(list(self._outputs)) or []
            results = model.run(self._inputs, options)
        except StatusError as error:
            raise RuntimeError(f"Error in execution: {error.reason}") from error
        except ValueError as error:
            raise RuntimeError(f"Error in execution: {error}") from error
        values = {
            name: OrtValue._of(results[position], model.signature.outputs[name])
            for name, position in zip(self._outputs, positions, strict=True)
        }
        for name, value in values.items():
            if name not in self._allocated_on and not _fits(value, self._outputs[name]):
                raise RuntimeError(
                    f"Error in execution: output {name!r} is {_described(value)}, "
                    f"but is bound to {_described(self._outputs[name])}."
                )
        for name, value in values.items():
            # As in onnxruntime, a later run writes over what an earlier one allocated.
            if _fits(value, self._outputs[name]):
                self._outputs[name]._data.copy_(value._data)
            else:
                moved = _moved(value._data, self._allocated_on[name], copy=False)
                self._outputs[name] = OrtValue._of(moved, value._type)
        self.synchronize_outputs()  # The caller may read its memory on any stream.


SessionIOBinding = IOBinding


def _fits(value: OrtValue, target: OrtValue) -> bool:
    ours, theirs = value._data, target._data
    are_tensors = isinstance(ours, Tensor) and isinstance(theirs, Tensor)
    return are_tensors and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)


def _described(value: OrtValue) -> str:
    shape = f" of shape {value.shape()}" if isinstance(value._data, Tensor) else ""
    return f"a {value.data_type()}{shape}"


def _moved(data: Any, device: torch.device, *, copy: bool) -> Any:
    if isinstance(data, list):
        return [_moved(item, device, copy=copy) for item in data]
    return data.to(device, copy=copy) if isinstance(data, Tensor) else data
