"""Probes of token frequency in the embedding tables."""
