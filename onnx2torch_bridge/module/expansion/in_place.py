"""Whether operators, which never change their inputs, can stand for a layer that works in place."""

from torch import fx, nn

from ..hooks import has_forward_hooks


def has_own_input(module: nn.Module, node: fx.Node) -> bool:
    """Whether nothing but this call can read the memory of its first argument."""
    source = node.args[0]
    if not isinstance(source, fx.Node) or source.op != "call_module" or len(source.users) > 1:
        return False
    maker = module.get_submodule(str(source.target))
    has_stock_weights = type(maker).__module__.startswith("torch.nn.") and hasattr(maker, "weight")
    return getattr(maker, "fresh", has_stock_weights) and not has_forward_hooks(maker)
