"""Finds the nodes at which the host has to wait for a GPU."""

from torch import fx, nn

from ..ir_tools.wrappers import wants_host
from ..ops.dtypes import STRING
from ..ops.registry import convention
from .inlining import flat_graph
from .origin import ELEMENT_TYPE, ORIGIN, Origin


def waiting_modules(root: nn.Module) -> dict[str, Origin]:
    """By their paths, the operators that read values back, or that copy to the device."""
    waiting = {}
    for prefix, graph in root.named_modules():
        if not isinstance(graph, fx.GraphModule):
            continue
        for node in flat_graph(graph).find_nodes(op="call_module"):
            called = graph.get_submodule(node.target)
            if ORIGIN in node.meta and _waits(node, called):
                waiting[f"{prefix}.{node.target}".removeprefix(".")] = node.meta[ORIGIN]
    return waiting


def _waits(node: fx.Node, called: nn.Module) -> bool:
    if getattr(called, "reads_data", False):
        return True
    # Strings live on the host, so whatever stands between them and tensors crosses over.
    origin: Origin = node.meta[ORIGIN]
    types = [element_type for element_type, _ in origin.inputs]
    if STRING not in (*types, *origin.output_types) or not _is_operator(called, origin):
        return False
    takes = convention(type(called))  # type: ignore[arg-type]
    tensors = [
        element_type
        for index, (element_type, given) in enumerate(zip(types, node.args, strict=False))
        if isinstance(given, fx.Node)
        and not wants_host(takes.slot(index), 0 if _is_number(given) else None)
    ]
    return ELEMENT_TYPE not in node.meta and any(
        element_type not in (0, STRING) for element_type in (*tensors, *origin.output_types)
    )


def _is_operator(called: nn.Module, origin: Origin) -> bool:
    """Not a step beside the node, and not control flow, whose subgraphs speak for themselves."""
    is_own = getattr(called, "onnx_op", ("", ""))[1] == origin.op_type
    return is_own and not any(isinstance(each, fx.GraphModule) for each in called.children())


def _is_number(node: fx.Node) -> bool:
    return node.op != "get_attr" and ELEMENT_TYPE in node.meta
