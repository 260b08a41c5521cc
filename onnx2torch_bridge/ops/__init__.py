"""One nn.Module per ONNX operator, at the operator's newest meaning; a file per family.

Nothing here imports onnx, and imports are relative, so that these files also work when copied
beside generated source.
"""
