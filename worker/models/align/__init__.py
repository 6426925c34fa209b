"""The `ctc` kind: timing a given text against a recording."""
