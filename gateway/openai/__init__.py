"""OpenAI's API: transcription, speech, chat and Realtime."""
