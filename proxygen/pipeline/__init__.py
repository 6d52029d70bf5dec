"""Pipelines: a TOML file read as an ordered list of stages, and running them."""
