"""Evaluating units on recordings with reference texts. Start at `run.py`, which runs a batch for each unit."""
