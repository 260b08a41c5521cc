"""convert(): reading, passes and lowering in a row."""

import gc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch

from .errors import InputError, UnsupportedError
from .lowering.builder import lower
from .lowering.trial_run import try_other_sizes
from .module.converted import ConvertedModule
from .passes.pipeline import expose, prepare
from .passes.sizes.freeing import free_sizes
from .passes.sizes.request import DynamicAxes, read_request
from .reading.sources import Source, opened_model

_CPU = torch.device("cpu")


def convert(
    source: Source,
    *,
    device: torch.device | str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    dynamic_batch: bool = False,
    trainable: Mapping[str, bool] | None = None,
    mmap: bool | None = None,
    base_dir: str | os.PathLike[str] | None = None,
) -> ConvertedModule:
    """Translates an ONNX model into a trainable torch.fx.GraphModule, in eval mode.

    Args:
        source: A path, "hf://org/repo/path.onnx", bytes, a ModelProto or an onnx_ir.Model. It is
            never changed.
        device: Where the weights go; torch's default device if not given.
        inputs: Names of ONNX values to take as the first inputs. Those of the model's own inputs
            that are still needed follow them.
        outputs: Names of ONNX values to return in place of the model's outputs.
        dynamic_axes: Sizes to free though the file has them baked in, by input and axis, as
            {"x": {0: "batch", 2: "height"}}. The rows of a batch must not bear on one another.
        dynamic_batch: Short for naming the first axis of the inputs "batch".
        trainable: Overrides, by ONNX name, which constants become parameters.
        mmap: Whether weights stay mapped from their file, copy-on-write. By default they do if
            there is over 1 GiB of external data; otherwise the module owns a copy.
        base_dir: The folder of the external data. A model given in memory reads none without it.
    """
    target = usable_device(device)
    with converting(), opened_model(source, base_dir=base_dir, mmap=mmap) as model:
        declared = expose(model, _names("inputs", inputs), _names("outputs", outputs))
        if dynamic_axes is None and not dynamic_batch:
            return lower(model, prepare(model, declared, trainable=trainable), target)
        request = read_request(declared, dynamic_axes, dynamic_batch)
        signature = prepare(
            model, declared, resize=lambda graph, _: free_sizes(graph, request), trainable=trainable
        )
        module = lower(model, signature, _CPU)
        try_other_sizes(module, request)
        return module.to(target)


def _names(argument: str, names: Sequence[str] | None) -> list[str]:
    if names is not None and (isinstance(names, str) or not names):
        raise InputError(f"{argument}= takes a list of one or more names, not {names!r}.")
    return list(names or ())


def usable_device(device: torch.device | str | None) -> torch.device:
    try:
        target = torch.get_default_device() if device is None else torch.device(device)
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UnsupportedError(f"The device {str(device)!r} is not available: {reason}.") from error
    return target


@contextmanager
def converting() -> Iterator[None]:
    """Shields a conversion from the caller's torch modes, and from the garbage collector.

    A graph is many small objects that all stay alive, so collecting would only rescan them.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    # Entering a device slows every torch call down.
    on_cpu = nullcontext() if torch.get_default_device() == _CPU else _CPU
    try:
        with on_cpu, torch.inference_mode(False):
            yield
    finally:
        if was_collecting:
            gc.enable()
