"""At opset 8, Scan ran once for each sample of a batch, and each sample had a length of its own."""

import onnx_ir as ir

from ..ir_tools.cleanup import RESULT
from ..ir_tools.editing import Rewrite, attribute, set_attribute, set_input
from ..ops.base import BRIDGE
from .upgrade import adapter


@adapter("Scan", before=9)
def _scan_each_sample(node: ir.Node) -> None:
    """Makes the node a Scan over the batch, whose body holds the Scan over time."""
    lengths, *inputs = node.inputs
    scanned = attribute(node, "num_scan_inputs")
    if not 0 < scanned <= len(inputs):
        raise ValueError(f"num_scan_inputs is {scanned}, of {len(inputs)} inputs")
    carried = len(inputs) - scanned
    outer_inputs = inputs if lengths is None else [*inputs, lengths]
    sample = [ir.Value(name=value.name if value else None) for value in outer_inputs]

    ends = [
        ir.Node(BRIDGE, RESULT, [None], outputs=[ir.Value(name=value.name)], name="")
        for value in node.outputs
    ]
    graph = ir.Graph(sample, [end.outputs[0] for end in ends], nodes=ends, name="sample")
    ends[0].name, ends[0].meta["op_type"] = node.name, node.op_type  # For the new nodes to inherit.
    rewrite = Rewrite(ends[0])
    sources = sample[carried : len(inputs)]
    if lengths is not None:
        length = rewrite.add("Unsqueeze", sample[-1], [0])
        missing = rewrite.add("Sub", rewrite.add("Shape", sources[0], end=1), length)
        pads = rewrite.add("Concat", [0], missing, axis=0)
        sources = [rewrite.add("Slice", source, [0], length) for source in sources]
    attributes = {
        "body": attribute(node, "body"),
        "num_scan_inputs": scanned,
        "scan_input_directions": attribute(node, "directions"),
    }
    inner = rewrite.add_node("Scan", [*sample[:carried], *sources], attributes, outputs=len(ends))
    for index, (end, result) in enumerate(zip(ends, inner.outputs, strict=True)):
        if lengths is not None and index >= carried:
            result = rewrite.add("Pad", result, pads, None, [0])
        set_input(end, 0, result)

    node.attributes.clear()
    set_attribute(node, "body", graph)
    set_attribute(node, "num_scan_inputs", len(outer_inputs))
    node.resize_inputs(len(outer_inputs))
    for index, value in enumerate(outer_inputs):
        set_input(node, index, value)
