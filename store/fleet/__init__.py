"""What workers, beat and clients know of each other: presence, demand, published settings, commands and metrics."""
