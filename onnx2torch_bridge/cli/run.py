"""onnx2torch-bridge run"""

from pathlib import Path
from typing import Annotated

import typer

from .options import Device, Dim, DynamicBatch, Inputs, Json, Model, Optimize, Seed, Value
from .output import print_json, print_line, print_table, showing_progress


def run_model(
    model: Model,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Save the outputs: .npz, or .npy or .pb for one."
        ),
    ] = None,
    dim: Dim = None,
    seed: Seed = 0,
    value: Value = None,
    dynamic_batch: DynamicBatch = False,
    device: Device = "cpu",
    optimize: Optimize = False,
    as_json: Json = False,
) -> None:
    """Run a model, and sum up its outputs."""
    with showing_progress() as progress:
        from . import run_outputs
        from .loading import keep_off, load

        if output is not None:
            run_outputs.check_name(output)
            keep_off(output, inputs or ())
        progress("Converting")
        loaded = load(model, device, output, outputs=value or None, dynamic_batch=dynamic_batch)
        progress("Running")
        run = loaded.run(inputs, dim, seed, loaded.optimized() if optimize else None)
        outputs = dict(zip(loaded.module.signature.output_names, run.results, strict=True))
        if output is not None:
            run_outputs.save(outputs, output)
    if as_json:
        print_json(run_outputs.to_dict(run.feeds, outputs) | {"made_up": run.made_up})
        return
    print_table(run_outputs.HEADINGS, [run_outputs.row(*each) for each in outputs.items()])
    print_line(f"Ran on {run.inputs_text()}.")
    if output is not None:
        print_line(f"Wrote {output}.")
