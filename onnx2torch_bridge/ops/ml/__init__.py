"""ai.onnx.ml: classical models and their preprocessing."""
