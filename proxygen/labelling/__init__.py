"""Pseudo-labels: the labellers, their scores, and the filter's rule."""
