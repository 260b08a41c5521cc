from ..api import *  # noqa: F403
from ..session import InferenceSession

Session = InferenceSession
