"""Dense networks and graphs, their readers (TFLite, ONNX, torch, scikit-learn), and examples."""
