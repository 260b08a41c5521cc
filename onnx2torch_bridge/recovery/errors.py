"""What load_weights refuses."""

from ..errors import BridgeError


class RecoveryError(BridgeError):
    """The module cannot be shown to compute what the file does. It was left as it was."""

    layer: str | None = None
    """The path of the first layer that differs, if the outputs differ."""
