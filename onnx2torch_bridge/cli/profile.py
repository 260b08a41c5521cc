"""onnx2torch-bridge profile"""

from typing import Annotated

import typer

from .options import Device, Dim, DynamicBatch, Inputs, Json, Model, Seed
from .output import print_json, print_line, print_table, showing_progress


def profile(
    model: Model,
    inputs: Inputs = None,
    dim: Dim = None,
    seed: Seed = 0,
    dynamic_batch: DynamicBatch = False,
    device: Device = "cpu",
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Runs to time.  [default: as fit in a second]"),
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="Rows in each table.")] = 10,
    as_json: Json = False,
) -> None:
    """Time a model by ONNX node and by operator type."""
    with showing_progress() as progress:
        from ..reading.arrays import torch_inputs
        from .loading import load
        from .timing import time_nodes

        progress("Converting")
        loaded = load(model, device, dynamic_batch=dynamic_batch)
        progress("Warming up")
        run = loaded.run(inputs, dim, seed)
        arguments = torch_inputs(loaded.module.signature, run.feeds, loaded.device)
        timings = time_nodes(loaded.module, [*arguments.values()], loaded.device, runs, progress)
    if as_json:
        print_json(timings.to_dict())
        return
    total = timings.node_seconds

    def cells(seconds: float) -> list[str]:
        return [f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}"]

    operators = [[o.op_type, str(o.nodes), *cells(o.seconds)] for o in timings.operators()[:top]]
    print_table(("Operator", "Nodes", "ms", "Share"), operators)
    print_line("")
    nodes = [[n.name, n.op_type, n.shape, *cells(n.seconds)] for n in timings.nodes[:top]]
    print_table(("Node", "Operator", "Shape", "ms", "Share"), nodes)
    print_line("")
    print_line(f"The fastest of {timings.runs} runs on {device}, with {run.inputs_text()}.")
    print_line(
        f"A whole call takes {timings.call_seconds * 1e3:.3f} ms, "
        f"and its nodes one by one {total * 1e3:.3f} ms."
    )
