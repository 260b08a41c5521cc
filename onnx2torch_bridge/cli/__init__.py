"""The onnx2torch-bridge command. Each subcommand has a file, and imports torch only when run."""

from collections.abc import Sequence

from .running import make_app, run
from .verify import verify

app = make_app()
app.command()(verify)


@app.callback()
def _overview() -> None:
    """Turn ONNX models into PyTorch modules, and check them.

    Exits with 0 for success, 1 for a mismatch and 2 for bad input.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    return run(app, "onnx2torch-bridge", arguments)
