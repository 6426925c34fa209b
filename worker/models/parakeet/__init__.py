"""The `parakeet` kind: token-and-duration transducers (TDT) with a FastConformer encoder."""
