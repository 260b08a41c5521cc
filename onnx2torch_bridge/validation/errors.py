"""What verify refuses."""

from ..errors import BridgeError


class DataSetError(BridgeError):
    """A folder or archive does not hold a model with data sets that fit it."""
