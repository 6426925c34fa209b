"""The Celery app, routing, and the messages that wake workers."""
