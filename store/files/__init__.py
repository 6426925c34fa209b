"""Audio and other files: storage, transfers, input roots and speech outputs."""
