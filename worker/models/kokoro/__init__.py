"""The `kokoro` kind: Kokoro's text-to-speech model, on torch."""
