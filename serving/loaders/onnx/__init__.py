"""The `onnx` platform."""
