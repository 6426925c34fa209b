"""The fleet that runs on one machine under a supervisor, for `up` and for a client with no `redis_url`."""
