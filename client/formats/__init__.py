"""Writing results as text, JSON, subtitles and tables."""
