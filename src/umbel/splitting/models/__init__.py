"""Fully connected networks, the readers for ONNX, torch and scikit-learn, and examples."""
