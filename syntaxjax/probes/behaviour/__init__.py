"""Probes of what a model predicts."""
