"""Finding personal data in a transcript, as people say it and models write it, and putting labels in its place."""
