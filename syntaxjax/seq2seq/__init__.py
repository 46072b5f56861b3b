"""STEP (Lindemann et al., 2024): syntactic transformations of sentences."""
