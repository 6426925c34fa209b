"""From a file's bytes to samples, each at its true time."""
