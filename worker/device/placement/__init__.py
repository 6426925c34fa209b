"""Choosing a device and an engine for each unit, and finding out whether they work together."""
