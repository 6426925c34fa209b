"""The `kokoro` kind."""
