"""Decoding recordings and finding the speech in them."""
