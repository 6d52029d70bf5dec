"""Diffusion models behind one interface, and the samplers that draw from them."""
