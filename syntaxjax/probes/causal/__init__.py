"""Probes that change a model's activations, and measure what follows."""
