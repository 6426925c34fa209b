"""The client's two ways to a fleet: straight to its Redis and storage, or through a gateway."""
