"""Ties the residency manager to the fleet. It stands apart, since the manager is public and needs no Redis."""
