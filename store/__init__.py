"""Shared state: records, leases and presence in Redis; audio in storage."""
