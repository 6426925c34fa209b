"""Finding personal data in a transcript, as people say it and recognisers write it, and replacing it with labels."""
