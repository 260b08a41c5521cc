from ..api import *  # noqa: F403
from ..errors import *  # noqa: F403
from ..options import SessionOptions


def get_default_session_options() -> SessionOptions:
    return SessionOptions()
