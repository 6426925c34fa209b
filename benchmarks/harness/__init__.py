"""What the benchmark suites share: test fleets, labelled speech, measuring and reporting."""
