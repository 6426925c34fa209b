"""Decoding a file into samples whose times stay correct across damage and seeks."""
