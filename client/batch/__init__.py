"""Batches: many jobs from a folder or a manifest, with outputs on disk and a state that outlives the run.

Start at `run.py`. The *plan* is the current run's rows, in a temporary SQLite table. A row's *stem* is the path of
its output files under the output folder, without their extensions.
"""
