"""Programs that the commands start, so that they need not import a worker's libraries."""
