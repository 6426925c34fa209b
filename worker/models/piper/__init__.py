"""The `piper` kind: Piper's voices on ONNX Runtime."""
