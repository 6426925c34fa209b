"""The `whisper` kind."""
