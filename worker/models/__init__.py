"""A package for each kind, and what the kinds share. Nothing here knows of Redis or Celery."""
