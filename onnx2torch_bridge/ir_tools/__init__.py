"""What every stage that works on onnx-ir graphs shares."""
