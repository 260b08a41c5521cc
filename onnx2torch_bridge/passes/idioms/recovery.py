"""The order in which exporters' idioms are turned back into layers."""

import onnx_ir as ir


def recover_layers(graph: ir.Graph) -> None:
    pass
