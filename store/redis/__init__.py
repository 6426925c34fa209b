"""Reaching Redis: the client, its pools, Sentinel, its errors, Lua scripts, and writes while its memory is full."""
