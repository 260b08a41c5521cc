"""From a prepared onnx_ir.Model to a torch.fx.GraphModule."""
