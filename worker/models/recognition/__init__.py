"""What the kinds that take a recording share."""
