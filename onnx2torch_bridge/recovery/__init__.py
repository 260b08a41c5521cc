"""Fills a module of the user's own with the weights of an ONNX file."""
