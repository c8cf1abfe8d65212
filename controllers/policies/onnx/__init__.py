"""Exporting policies as ONNX graphs."""
