"""Fitted scalers to and from scikit-learn, and to ONNX through skl2onnx."""
