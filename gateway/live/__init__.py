"""Live transcription: the session that dictation, the Realtime API and Wyoming share."""
