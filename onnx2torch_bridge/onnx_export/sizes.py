"""Settles the sizes of a model that may have been edited."""

import onnx_ir as ir

from ..errors import ExportError
from ..module.converted import ConvertedModule
from ..module.edits import findings
from ..passes.sizes.following import write_sizes_as_numbers


def settle_sizes(graph: ir.Graph, module: ConvertedModule) -> None:
    """Takes the module's graph, with its types inferred."""
    found = findings(module, module.signature)
    if found and found.misfit:
        raise ExportError(
            f"The edited model cannot run, so nothing was written. {found.misfit.rstrip('.')}. "
            "Change that node too, or the layer before it."
        )
    write_sizes_as_numbers(graph)
