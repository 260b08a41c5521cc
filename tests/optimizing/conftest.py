"""Every test here also checks each kernel that it runs against the traits that it declares."""

import pytest
import torch
from torch import Tensor

from onnx2torch_bridge.optimizing.kernels.base import Kernel
from onnx2torch_bridge.optimizing.replay.listing import leaves
from onnx2torch_bridge.optimizing.replay.recording import is_recording


def tensors(value):
    dense = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor) and not leaf.is_mkldnn)
    return [each for each in dense if each.numel() and not each.is_meta]


def memory(value):
    return {each.untyped_storage().data_ptr() for each in tensors(value)}


def owned_inputs(kernel, args):
    """Those that a rewrite has promised that nothing reads again."""
    if getattr(kernel, "owns_residual", False):
        return args[1:]
    overwrites = getattr(kernel, "in_place", False) or hasattr(kernel, "method")
    return args[:1] if overwrites else ()


def check_traits(kernel, args, result):
    if kernel.fresh:
        kept = memory((args, list(vars(kernel).values()))) - memory(owned_inputs(kernel, args))
        assert memory(result).isdisjoint(kept), f"{kernel} is not fresh"
    if kernel.elementwise and tensors(result):
        assert result.shape == torch.broadcast_shapes(*(each.shape for each in args))
    if kernel.moves_elements and tensors(result):
        given = args[0].nan_to_num()
        assert all(torch.isin(part.nan_to_num(), given).all() for part in tensors(result))


def checked(call):
    def call_and_check(kernel, *args):
        result = call(kernel, *args)
        if not is_recording():
            check_traits(kernel, args, result)
        return result

    return call_and_check


def subclasses(cls):
    return {each for child in cls.__subclasses__() for each in (child, *subclasses(child))}


@pytest.fixture(autouse=True)
def kernels_have_their_traits(monkeypatch):
    for cls in subclasses(Kernel):
        if "__call__" in vars(cls):
            monkeypatch.setattr(cls, "__call__", checked(cls.__call__))
