"""Pipelines as jobs for Slurm and Kubernetes."""
