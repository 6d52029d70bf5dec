"""Measurements behind the figures in docs/. `python -m benchmarks` times proxygen and its peers."""
