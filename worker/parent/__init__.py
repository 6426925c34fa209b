"""A worker's parent, Celery's main process: it fetches messages and renews leases, and never touches the device."""
