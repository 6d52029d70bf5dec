"""Threat models and the attacks within them. Images, perturbations and losses stay in float32."""
