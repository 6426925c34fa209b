"""The other programs that the benchmarks compare speechfleet with."""
