"""Connects the residency manager to the fleet's Redis. The manager is public and needs no Redis, so it lives apart."""
