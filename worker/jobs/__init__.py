"""The CPU side of a job: claim a part, read its input, submit pieces, and commit the result. Start at `life.py`."""
