"""Tells whether a module may compute something other than its class says."""

from torch import nn


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
