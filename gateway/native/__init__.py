"""The fleet's own API: jobs and their outputs, alignment, dictation, the caller's account and monitoring."""
