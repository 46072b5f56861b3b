"""Measurements of a model, each with its floor or control."""
