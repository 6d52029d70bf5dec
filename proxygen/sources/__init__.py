"""Datasets in other people's formats: one reader a format, and their conversion to shards."""
