"""Deepgram's speech-to-text API: `/v1/listen`, for a recording and for a live stream."""
