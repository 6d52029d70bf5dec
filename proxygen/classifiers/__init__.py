"""Classifiers from [0, 1] images to logits: building, loading and speeding them up."""
