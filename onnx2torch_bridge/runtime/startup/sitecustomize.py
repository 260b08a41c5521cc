"""`exec` puts this folder on PYTHONPATH, so Python runs this file as each process starts."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# Python runs one file of this name, so the one that this hides is run from here.
if (_hidden := PathFinder.find_spec("sitecustomize")) and _hidden.loader:
    sys.modules["sitecustomize"] = _module = module_from_spec(_hidden)
    _hidden.loader.exec_module(_module)

# The program may also start a Python of another environment, which is left as it is.
if find_spec("onnx2torch_bridge") and find_spec("torch"):
    from onnx2torch_bridge.runtime.installing import install_from_environment

    install_from_environment()
