"""The `pii` kind: a token classifier that finds the personal data in a transcript."""
