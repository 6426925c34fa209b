"""The `diarize` kind: who spoke when."""
