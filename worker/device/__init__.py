"""The device process: it batches the pieces that job runners submit, and decides which jobs they take."""
