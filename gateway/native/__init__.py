"""The fleet's own API: jobs, voices, dictation, the caller's account and monitoring."""
