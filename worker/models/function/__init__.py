"""The `function` kind: a model that a user's own loader returns."""
