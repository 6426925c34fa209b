"""The Celery app, routing, admission, and the policies by which workers choose what to do."""
