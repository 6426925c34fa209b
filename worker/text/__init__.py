"""Text processing: cutting, normalising and phonemising text for speech, and redacting transcripts."""
