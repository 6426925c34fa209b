"""The `clone` kind: Pocket TTS, which speaks in the voice of a short recording."""
