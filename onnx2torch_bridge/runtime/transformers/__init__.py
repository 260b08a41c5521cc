"""What programs need of onnxruntime.transformers where the real package is absent."""
