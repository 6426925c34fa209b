"""OpenAI's API: transcription, speech, chat, Realtime, and the lists of models and voices."""
