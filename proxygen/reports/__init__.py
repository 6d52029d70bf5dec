"""The report: one HTML page about a stage or a run, which needs nothing from the network."""
