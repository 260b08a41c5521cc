"""Rewrites of an onnx_ir.Model, one small pass a file. `pipeline.py` gives their order."""
