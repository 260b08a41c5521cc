"""From a module to ONNX."""
