"""Enrolled voices, and the speaker cache's metadata."""
