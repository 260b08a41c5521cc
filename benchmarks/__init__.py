"""Times this converter beside the others and onnxruntime: python -m benchmarks."""
