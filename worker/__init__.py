"""One device: its resident units, the stage runner and the Celery boot steps."""
