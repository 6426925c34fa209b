"""A worker's parent: Celery's boot steps, the choice of queue, and the heartbeat. It never touches the device."""
