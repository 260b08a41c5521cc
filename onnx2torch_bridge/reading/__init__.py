"""From a file to an onnx_ir.Model, its weights and its signature."""
