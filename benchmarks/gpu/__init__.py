"""`make gpu-check`, and `make gpu-kit`, which packs the check for a host with no network."""
