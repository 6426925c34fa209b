"""The device process, Celery's one child: it batches the pieces that runners submit, and decides which jobs they claim.

A job enters at `executor.py`, and the loop that runs the model is in `run.py`.
"""
