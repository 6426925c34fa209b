"""The scheduling policies. Each is a pure function from a snapshot to a decision."""
