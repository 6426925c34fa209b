"""Batches: many jobs from a folder or a manifest, with outputs on disk and a state that outlives the run."""
