"""Live transcription: the session that dictation, the Realtime API and Wyoming share.

A *turn* is one speaker's turn, from the start of speech to a pause or a commit. A turn is cut into *utterances*, and
each utterance is one job. A *partial* transcript is of an unfinished utterance, and a *final* one replaces it.
"""
