"""Reaching Redis: the client, its pools, Sentinel, its errors, and writes while its memory is full."""
