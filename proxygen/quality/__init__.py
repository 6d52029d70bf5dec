"""Judging synthetic images and models."""
