"""The shared layers, and one file for each family of models."""
