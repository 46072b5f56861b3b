"""STEP: syntactic transformations, their prefix and examples, and T5's objectives."""
