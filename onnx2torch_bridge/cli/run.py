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
        from ..passes.samples import described
        from . import results
        from .loading import keep_off, load

        if output is not None:
            results.check_name(output)
            keep_off(output, inputs or ())
        progress("Converting")
        loaded = load(model, device, output, outputs=value or None, dynamic_batch=dynamic_batch)
        progress("Running")
        feeds, values = loaded.run(inputs, dim, seed, loaded.optimized() if optimize else None)
        outputs = dict(zip(loaded.module.signature.output_names, values, strict=True))
        if output is not None:
            results.save(outputs, output)
    if as_json:
        print_json(results.to_dict(feeds, outputs))
        return
    print_table(results.HEADINGS, [results.row(*each) for each in outputs.items()])
    print_line(f"Ran on {described(feeds)}" + ("." if inputs else f", made up with seed {seed}."))
    if output is not None:
        print_line(f"Wrote {output}.")
