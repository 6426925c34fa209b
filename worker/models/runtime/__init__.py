"""What engines share: the hub, weights, conversions, ONNX graphs and sessions, and CUDA graphs."""
