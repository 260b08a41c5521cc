"""From a module to ONNX, and to Python source."""
