"""Pixel-space diffusion models: loading, sampling and training them."""
