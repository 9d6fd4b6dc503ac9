"""A trained policy, as a video or as an ONNX model."""
